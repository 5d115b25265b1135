import json
import os
import resource
import shutil

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch
from support import ROOT
from support.language_models import assert_close, each_kind, tiny_model, tokens

from ssm_cuda.nn import MambaConfig, MambaLMHeadModel

load = MambaLMHeadModel.from_pretrained
CONFIG, PICKLED, SAFE = "config.json", "pytorch_model.bin", "model.safetensors"


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.fixture
def folder(tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def as_safetensors(folder):
    safetensors.torch.save_model(load(folder), folder / SAFE)
    (folder / PICKLED).unlink()


def edit_config(folder, **fields):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | fields))


@each_kind
@pytest.mark.parametrize("is_safe", [False, True])
def test_a_saved_model_comes_back(tmp_path, device, kind, is_safe):
    model, x = tiny_model(kind, device), tokens(2, 5, device)
    model.save_pretrained(str(tmp_path / "new" / "folder"))
    if is_safe:
        as_safetensors(tmp_path / "new" / "folder")
    loaded = load(str(tmp_path / "new" / "folder"), device=device)
    assert loaded.config == model.config
    assert torch.equal(loaded(x).logits, model(x).logits)
    is_tied = loaded.lm_head.weight is loaded.backbone.embedding.weight
    assert is_tied == model.config.tie_embeddings


def test_loading_in_16_bits_keeps_the_float32_parameters_and_their_marks(folder):
    mixer = load(folder, dtype=torch.bfloat16).backbone.layers[0].mixer
    assert (mixer.in_proj.weight.dtype, mixer.A_log.dtype) == (torch.bfloat16, torch.float32)
    assert mixer.A_log._no_weight_decay


def test_a_config_with_other_containers_and_attributes_comes_back(tmp_path):
    model = tiny_model("hybrid", attn_layer_idx=range(1, 2))
    model.config.use_cache = False
    model.save_pretrained(tmp_path)
    assert_same_weights(load(tmp_path), model)


def test_a_save_wins_over_older_safetensors(folder):
    as_safetensors(folder)
    tiny_model(seed=1).save_pretrained(folder)
    assert_same_weights(load(folder), tiny_model(seed=1))


@pytest.mark.parametrize("is_safe", [False, True])
def test_a_hub_name_is_found_in_its_cache(folder, tmp_path, monkeypatch, is_safe):
    if is_safe:
        as_safetensors(folder)
    repository, commit = tmp_path / "cache" / "models--owner--tiny", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "old").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same_weights(load("owner/tiny", revision="old"), tiny_model())
    for name in ("owner/other", "runs/first/model"):
        with pytest.raises(FileNotFoundError, match=f"{name} is not a folder, .* no config.json"):
            load(name)


def test_missing_files_are_named(folder):
    with pytest.raises(FileNotFoundError, match=r"there is no folder .*absent"):
        load(folder / "absent")
    with pytest.raises(NotADirectoryError, match=r"pytorch_model.bin is a file"):
        load(folder / PICKLED)
    for name in (PICKLED, CONFIG):
        (folder / name).unlink()
        with pytest.raises(FileNotFoundError, match=f"model has no {name}"):
            load(folder)


@pytest.mark.every_case
@pytest.mark.parametrize("name", [CONFIG, PICKLED, SAFE])
def test_truncated_files_are_named(folder, name):
    if name == SAFE:
        as_safetensors(folder)
    whole = (folder / name).read_bytes()
    for size in (0, 3, 100, len(whole) // 2, len(whole) - 3):
        (folder / name).write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"{name} is (not valid JSON|truncated|damaged)"):
            load(folder)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"d_model": 8}, r"bin does not .*embedding.weight has shape \(32, 16\), not \(32, 8\)"),
        ({"n_layer": 3}, "bin does not .* it lacks backbone.layers.2.* and 7 more"),
        ({"n_layer": 1}, "bin does not .* the model has no backbone.layers.1"),
        ({"d_model": "16"}, "json describes no model: .* d_model must be an int, got '16'"),
        ({"n_layer": 0}, "json describes no model: .* n_layer must be at least 1"),
        ({"rms_norm": "false"}, "rms_norm must be a bool, got 'false'"),
        ({"attn_layer_idx": "1"}, "attn_layer_idx must be a list of ints"),
        ({"ssm_cfg": []}, "ssm_cfg must be a dict"),
        ({"ssm_cfg": {"layer": "Mamba4"}}, "json describes no model: .* got 'Mamba4'"),
        ({"ssm_cfg": {"states": 4}}, "json describes no model: .*'states'"),
        ({"attn_cfg": {"causal": "false"}}, "json: causal of attn_cfg must not be text"),
        ({"n_layers": 2}, r"json has keys that MambaConfig does not: \['n_layers'\]"),
        ({"model_type": "mamba"}, "json describes .* Load it with transformers"),
    ],
)
def test_a_wrong_config_is_named(folder, fields, message):
    edit_config(folder, **fields)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_key_with_two_values_is_refused(folder):
    (folder / CONFIG).write_text('{"rms_norm": true, "rms_norm": false}')
    with pytest.raises(ValueError, match="'rms_norm' is both True and False"):
        load(folder)


def test_a_mistake_in_the_call_is_not_blamed_on_the_file(folder):
    for keywords in ({"dtyp": torch.float16}, {"dtype": "float16"}):
        with pytest.raises(TypeError, match="dtyp"):
            load(folder, **keywords)


def test_untied_weights_are_not_tied_silently(tmp_path):
    tiny_model(tie_embeddings=False).save_pretrained(tmp_path)
    edit_config(tmp_path, tie_embeddings=True)
    with pytest.raises(ValueError, match=r"lm_head.weight differs from backbone.embedding.weight"):
        load(tmp_path)


def test_loading_runs_no_code_and_takes_only_a_state_dict(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    contents = {
        "holds more than tensors": {"weight": MakesAFolder()},
        "must hold a state dict, got list": [torch.ones(1)],
        "must hold only tensors, unlike 'model', 'step'": {"model": {}, "step": 3},
    }
    for message, content in contents.items():
        torch.save(content, folder / PICKLED)
        with pytest.raises(ValueError, match=f"{PICKLED} .*{message}"):
            load(folder)
    assert not (folder / "made").exists()


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_save_that_runs_out_of_room_leaves_the_old_checkpoint(folder):
    before, limits = contents_of(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    model = tiny_model("hybrid")
    with pytest.raises(OSError, match=r"cannot write .*pytorch_model.bin: .*File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            model.save_pretrained(folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents_of(folder) == before


@pytest.mark.parametrize("name", [CONFIG, PICKLED])
def test_an_interrupt_at_either_rename_leaves_the_old_checkpoint(folder, monkeypatch, name):
    before, replace = contents_of(folder), os.replace

    def interrupted(source, target):
        if source.name == name:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tiny_model("hybrid").save_pretrained(folder)
    assert contents_of(folder) == before


def test_saving_again_keeps_permissions_and_other_files(folder):
    (folder / PICKLED).chmod(0o600)
    (folder / "tokenizer.json").write_text("{}")
    load(folder).save_pretrained(folder)
    assert (folder / PICKLED).stat().st_mode & 0o777 == 0o600
    assert contents_of(folder).keys() == {CONFIG, PICKLED, "tokenizer.json"}
    assert_same_weights(load(folder), tiny_model())


# mamba_ssm 2.3.2 wrote these, and gave the logits with its Triton kernels under the interpreter.
# Those of Mamba-3 are from its commit e9594ce, in float32, with its reference as the MIMO kernel.
OF_MAMBA_SSM = ROOT / "tests" / "stored" / "mamba_ssm"
each_original = pytest.mark.parametrize(
    "name", ["mamba1", "mamba2", "attention", "mlp", "mamba3", "mamba3-mimo"]
)


@each_original
@pytest.mark.every_case
def test_checkpoints_of_mamba_ssm_give_its_logits(name, device):
    stored = torch.load(OF_MAMBA_SSM / "expected.pt", device)[name]
    model = MambaLMHeadModel.from_pretrained(OF_MAMBA_SSM / name, device)
    assert_close(model(stored["tokens"]).logits, stored["logits"])
    output = model.generate(
        stored["tokens"][:, :5], 21, teacher_outputs=stored["tokens"], output_scores=True,
        return_dict_in_generate=True,
    )  # fmt: skip
    assert_close(torch.stack(output.scores, 1), stored["logits"][:, 4:-1])


@each_original
def test_we_write_what_mamba_ssm_wrote(name, tmp_path):
    MambaLMHeadModel.from_pretrained(OF_MAMBA_SSM / name).save_pretrained(tmp_path)
    ours, theirs = (
        (json.loads((each / "config.json").read_text()), torch.load(each / "pytorch_model.bin"))
        for each in (tmp_path, OF_MAMBA_SSM / name)
    )
    assert ours[0] == theirs[0] and list(ours[1]) == list(theirs[1])
    torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=0)


@each_original
def test_a_seed_gives_the_weights_of_mamba_ssm(name):
    config = MambaConfig(**json.loads((OF_MAMBA_SSM / name / "config.json").read_text()))
    torch.manual_seed(0)
    weights = MambaLMHeadModel(config).state_dict()
    sums = {key: weight.double().sum().item() for key, weight in weights.items()}
    expected = torch.load(OF_MAMBA_SSM / "expected.pt")[name]["initial_sums"]
    assert sums == pytest.approx(expected, abs=1e-4)


def test_an_offloaded_model_does_not_replace_its_checkpoint(folder):
    import accelerate

    before = contents_of(folder)
    with pytest.raises(ValueError, match=r"nothing was saved .* is on the meta device"):
        accelerate.cpu_offload(load(folder), "cpu").save_pretrained(folder)
    assert contents_of(folder) == before


def test_a_file_without_values_is_named(folder):
    torch.save(load(folder).to("meta").state_dict(), folder / PICKLED)
    with pytest.raises(ValueError, match=rf"{PICKLED}: .* is on the meta device"):
        load(folder)


def test_the_prefixes_of_wrappers_are_dropped(folder):
    expected, model = load(folder), load(folder)
    model.backbone = torch.compile(model.backbone)
    model.save_pretrained(folder / "compiled")
    assert list(torch.load(folder / "compiled" / PICKLED)) == list(expected.state_dict())
    torch.save({f"module.{k}": v for k, v in model.state_dict().items()}, folder / PICKLED)
    assert_same_weights(load(folder), expected)


@pytest.mark.parametrize("name", [PICKLED, SAFE])
def test_shards(folder, name):
    expected = load(folder)
    weights = {key: weight.clone() for key, weight in expected.state_dict().items()}
    files = {key: f"{index % 2}-{name}" for index, key in enumerate(weights)}
    save = torch.save if name == PICKLED else safetensors.torch.save_file
    for file in set(files.values()):
        save({key: weights[key] for key in weights if files[key] == file}, folder / file)
    (folder / PICKLED).unlink()
    index = folder / f"{name}.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    assert_same_weights(load(folder), expected)
    (folder / f"1-{name}").unlink()
    with pytest.raises(FileNotFoundError, match=f"has no 1-{name}"):
        load(folder)
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": f"../{name}"}}))
    with pytest.raises(ValueError, match="names files in its own folder"):
        load(folder)


def test_newer_safetensors_are_not_passed_over(folder):
    expected = load(folder)
    os.utime(folder / PICKLED, (0, 0))
    weights = {key: weight.clone() for key, weight in expected.state_dict().items()}
    safetensors.torch.save_file(weights, folder / SAFE)
    assert_same_weights(load(folder), expected)
    safetensors.torch.save_file({key: 2 * value for key, value in weights.items()}, folder / SAFE)
    with pytest.raises(ValueError, match=f"{SAFE} is newer than .*{PICKLED}, and differs"):
        load(folder)


def test_a_pointer_and_a_trainers_file_get_advice(folder):
    torch.save({"model": tiny_model().state_dict(), "step": 3}, folder / PICKLED)
    with pytest.raises(ValueError, match="under 'model', save that item alone"):
        load(folder)
    (folder / PICKLED).write_text("version https://git-lfs.github.com/spec/v1\nsize 5\n")
    with pytest.raises(ValueError, match=f"{PICKLED} is only a pointer .*git lfs pull"):
        load(folder)
