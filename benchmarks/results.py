"""Measured rows, and the JSON files that hold them."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

OURS = "ssm_cuda"
FORWARD, BOTH = "forward", "forward + backward"


@dataclass
class Row:
    """The measurements of one implementation on one pass of a case."""

    case: str
    description: str
    direction: str
    implementation: str
    roofline_us: float | None = None
    wall_us: float | None = None
    kernel_us: float | None = None
    peak_mib: float | None = None
    sent_bytes: int | None = None
    errors: dict[str, float] = field(default_factory=dict)  # By the name of the result.
    by_wall: bool = False  # This and the next field are those of the row's Case.
    is_overhead: bool = False

    @property
    def time_us(self) -> float:
        """The time that implementations are compared by."""
        time = self.wall_us if self.kernel_us is None or self.by_wall else self.kernel_us
        assert time is not None
        return time

    @property
    def worst_error(self) -> float | None:
        return max(self.errors.values(), default=None)


@dataclass
class Run:
    """The rows of one suite on one device."""

    hardware: str
    copy_gb_per_s: float
    versions: dict[str, str]
    rows: list[Row]
    note: str | None = None  # This says how the run differed from run.py's usual one.

    @classmethod
    def load(cls, path: Path) -> "Run":
        fields = json.loads(path.read_text())
        return cls(**fields | {"rows": [Row(**row) for row in fields["rows"]]})

    def save(self, path: Path) -> None:
        fields = dataclasses.asdict(self, dict_factory=_rounded_and_present)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(fields, indent=1) + "\n")


def _rounded_and_present(fields: list[tuple[str, object]]) -> dict[str, object]:
    return {
        name: float(f"{value:.6g}") if isinstance(value, float) else value
        for name, value in fields
        if value is not None and value is not False
    }
