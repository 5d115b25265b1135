/* ssm_cuda's inference operators, for programs without torch or Python. docs/c-api.md has the
 * rules, and docs/serving.md the shapes.
 *
 * Fill each struct with zeros, set its struct_size to its sizeof, and then set what you use.
 * An argument that is marked optional may be NULL. */
#ifndef SSM_CUDA_H_
#define SSM_CUDA_H_

#include <stddef.h>
#include <stdint.h>

#define SSM_CUDA_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t ssm_cuda_status;
enum {
  SSM_CUDA_OK = 0,
  SSM_CUDA_INVALID_ARGUMENT = 1,
  SSM_CUDA_WORKSPACE_TOO_SMALL = 2,
  SSM_CUDA_UNSUPPORTED = 3, /* This build has no CUDA, or is older than a field that is set. */
  SSM_CUDA_FAILED = 4       /* An error from CUDA, or of the system. */
};

enum { SSM_CUDA_DEVICE_CPU = 0, SSM_CUDA_DEVICE_CUDA = 1 };

enum {
  SSM_CUDA_FLOAT32 = 0,
  SSM_CUDA_FLOAT16 = 1,
  SSM_CUDA_BFLOAT16 = 2,
  SSM_CUDA_INT32 = 3,
  SSM_CUDA_INT64 = 4,
  SSM_CUDA_BOOL = 5,     /* One byte. */
  SSM_CUDA_COMPLEX64 = 6 /* Two floats, the real part first. */
};

enum { SSM_CUDA_NO_ACTIVATION = 0, SSM_CUDA_SILU = 1 };

enum { SSM_CUDA_BILINEAR = 0, SSM_CUDA_ZOH = 1, SSM_CUDA_DIRAC = 2 };

/* Mamba-3's A_form and pairing. */
enum {
  SSM_CUDA_DIRECT = 0,
  SSM_CUDA_LOG_DECAY = 1,
  SSM_CUDA_HEAVY_TAIL = 2,
  SSM_CUDA_SOFTPLUS = 3
};
/* The model pairs adjacent states in SISO, and by halves in MIMO. */
enum { SSM_CUDA_MODEL_PAIRING = 0, SSM_CUDA_ADJACENT = 1, SSM_CUDA_HALVES = 2 };

/* Only `data` is on the context's device. Nothing is kept after a call returns. */
typedef struct ssm_cuda_tensor {
  size_t struct_size;
  void* data;
  int32_t dtype;
  int32_t rank;
  const int64_t* sizes;
  const int64_t* strides; /* In elements, and not negative. NULL means contiguous. */
} ssm_cuda_tensor;

typedef struct ssm_cuda_context {
  size_t struct_size;
  int32_t device;  /* With CUDA it is the calling thread's current GPU. */
  int32_t threads; /* The most to use on the CPU, up to its processors. Zero means one. */
  void* stream;    /* A cudaStream_t. */
  void* workspace; /* On the device, with any alignment. */
  size_t workspace_bytes;
  int64_t batch_invariant; /* On a GPU, no bit of a row's results then depends on the batch. */
} ssm_cuda_context;

/* For the step and for both sequence updates. */
typedef struct ssm_cuda_scan_args {
  size_t struct_size;
  const ssm_cuda_tensor *state, *y; /* Written. y has the shape and type of x. */
  const ssm_cuda_tensor *x, *dt, *A, *B, *C;
  const ssm_cuda_tensor *D, *z, *dt_bias; /* Optional. */
  int64_t dt_softplus;
  const float* dt_limit;                              /* Optional: the minimum and the maximum. */
  const ssm_cuda_tensor *state_indices, *dst_indices; /* Optional. */
  const int64_t* pad_index;                           /* Optional. Default: -1. */
  const ssm_cuda_tensor* cu_seqlens;                  /* Optional. */
  /* Optional, and not for the step. */
  const ssm_cuda_tensor *has_initial_state, *checkpoint_offsets, *checkpoint_indices;
  const ssm_cuda_tensor* num_accepted; /* Optional, and only for the step. */
} ssm_cuda_scan_args;

typedef struct ssm_cuda_conv_args {
  size_t struct_size;
  const ssm_cuda_tensor *state, *y; /* Written. y has the shape and type of x. */
  const ssm_cuda_tensor *x, *weight;
  const ssm_cuda_tensor* bias; /* Optional. */
  int64_t activation;
  const ssm_cuda_tensor *state_indices, *dst_indices;    /* Optional. */
  const int64_t* pad_index;                              /* Optional. Default: -1. */
  const ssm_cuda_tensor *cu_seqlens, *has_initial_state; /* Optional. */
  const ssm_cuda_tensor *checkpoint_offsets, *checkpoint_indices, *num_accepted; /* Optional. */
} ssm_cuda_conv_args;

typedef struct ssm_cuda_deferred_args {
  size_t struct_size;
  const ssm_cuda_tensor *state, *ring_x, *ring_B, *ring_dt; /* Written. */
  const ssm_cuda_tensor* y; /* Written. It has the shape and type of x. */
  const ssm_cuda_tensor *x, *dt, *A, *B, *C;
  const ssm_cuda_tensor *D, *z, *dt_bias; /* Optional. */
  int64_t dt_softplus;
  const float* dt_limit;                             /* Optional: the minimum and the maximum. */
  const ssm_cuda_tensor *positions, *flush;          /* For plain steps. flush is optional. */
  const ssm_cuda_tensor *ring_start, *ring_count;    /* For speculative steps. */
  const ssm_cuda_tensor *state_indices, *cu_seqlens; /* Optional. */
  const int64_t* pad_index;                          /* Optional. Default: -1. */
  int64_t max_tokens; /* It may be zero for plain steps without cu_seqlens. */
} ssm_cuda_deferred_args;

typedef struct ssm_cuda_fold_args {
  size_t struct_size;
  const ssm_cuda_tensor* state; /* Written. */
  const ssm_cuda_tensor *ring_x, *ring_B, *ring_dt, *A, *count;
  const ssm_cuda_tensor *start, *state_indices, *dst_indices; /* Optional. */
  const int64_t* pad_index;                                   /* Optional. Default: -1. */
} ssm_cuda_fold_args;

typedef struct ssm_cuda_mamba2_step_args {
  size_t struct_size;
  const ssm_cuda_tensor *conv_state, *state; /* Written. */
  const ssm_cuda_tensor* y; /* Written. It has the type of x, and H * P channels. */
  const ssm_cuda_tensor *x, *dt, *A, *conv_weight;
  const ssm_cuda_tensor *conv_bias, *D, *z, *dt_bias; /* Optional. */
  int64_t dt_softplus;
  const float* dt_limit;              /* Optional: the minimum and the maximum. */
  const ssm_cuda_tensor* norm_weight; /* Optional. */
  double eps;                         /* Python's default is 1e-5. */
  int64_t norm_before_gate;
  const ssm_cuda_tensor *state_indices, *dst_indices; /* Optional. */
  const int64_t* pad_index;                           /* Optional. Default: -1. */
} ssm_cuda_mamba2_step_args;

/* For both the prefill and the step. */
typedef struct ssm_cuda_mamba3_args {
  size_t struct_size;
  const ssm_cuda_tensor *phase_state, *state, *B_state, *x_state; /* Written. */
  /* Written. It is like x, but has an axis of ranks if there is an x_weight and no y_weight. */
  const ssm_cuda_tensor* y;
  const ssm_cuda_tensor *x, *dt, *A, *B, *C, *trap, *rate;
  const ssm_cuda_tensor *D, *z, *dt_bias; /* Optional. */
  int64_t dt_softplus;
  int64_t A_form;
  double A_floor;
  const ssm_cuda_tensor *B_bias, *C_bias;                /* Optional. */
  const ssm_cuda_tensor *x_weight, *z_weight, *y_weight; /* Only for MIMO. y_weight is optional. */
  int64_t pairing;
  const ssm_cuda_tensor *state_indices, *dst_indices;    /* Optional. */
  const int64_t* pad_index;                              /* Optional. Default: -1. */
  const ssm_cuda_tensor *cu_seqlens, *has_initial_state; /* Optional. */
} ssm_cuda_mamba3_args;

typedef struct ssm_cuda_s5_args {
  size_t struct_size;
  const ssm_cuda_tensor *state, *y; /* Written. y has the shape and type of x. */
  const ssm_cuda_tensor *x, *dt, *A, *B, *C;
  const ssm_cuda_tensor *D, *deltaA; /* Optional. */
  int64_t discretization;
  int64_t conj_sym; /* Python's default is 1. */
} ssm_cuda_s5_args;

typedef struct ssm_cuda_readout_args {
  size_t struct_size;
  const ssm_cuda_tensor* y; /* Written. It has the shape and type of x. */
  const ssm_cuda_tensor *x, *states, *C, *dA_cumsum;
  const ssm_cuda_tensor* D; /* Optional. */
} ssm_cuda_readout_args;

typedef struct ssm_cuda_norm_args {
  size_t struct_size;
  const ssm_cuda_tensor* y;   /* Written. It has the shape and type of x. */
  const ssm_cuda_tensor* sum; /* Written: x + residual, like the residual. NULL without one. */
  const ssm_cuda_tensor* x;   /* Of one to three axes. */
  const ssm_cuda_tensor *weight, *bias, *z, *residual; /* Optional. */
  double eps;
  int64_t norm_before_gate;
  int64_t group_size; /* Zero means the whole width. */
} ssm_cuda_norm_args;

/* Each operator has two functions. The first gives the bytes of workspace that the second needs for
 * the same arguments. It reads no tensor's data, which may be NULL and then counts as aligned. */

SSM_CUDA_API ssm_cuda_status ssm_cuda_state_update_workspace(const ssm_cuda_context* context,
                                                             const ssm_cuda_scan_args* args,
                                                             size_t* bytes);
SSM_CUDA_API ssm_cuda_status ssm_cuda_state_update(const ssm_cuda_context* context,
                                                   const ssm_cuda_scan_args* args);

SSM_CUDA_API ssm_cuda_status ssm_cuda_selective_scan_update_workspace(
    const ssm_cuda_context* context, const ssm_cuda_scan_args* args, size_t* bytes);
SSM_CUDA_API ssm_cuda_status ssm_cuda_selective_scan_update(const ssm_cuda_context* context,
                                                            const ssm_cuda_scan_args* args);

SSM_CUDA_API ssm_cuda_status ssm_cuda_chunk_scan_update_workspace(const ssm_cuda_context* context,
                                                                  const ssm_cuda_scan_args* args,
                                                                  size_t* bytes);
SSM_CUDA_API ssm_cuda_status ssm_cuda_chunk_scan_update(const ssm_cuda_context* context,
                                                        const ssm_cuda_scan_args* args);

SSM_CUDA_API ssm_cuda_status ssm_cuda_causal_conv1d_update_workspace(
    const ssm_cuda_context* context, const ssm_cuda_conv_args* args, size_t* bytes);
SSM_CUDA_API ssm_cuda_status ssm_cuda_causal_conv1d_update(const ssm_cuda_context* context,
                                                           const ssm_cuda_conv_args* args);

SSM_CUDA_API ssm_cuda_status ssm_cuda_deferred_update_workspace(const ssm_cuda_context* context,
                                                                const ssm_cuda_deferred_args* args,
                                                                size_t* bytes);
SSM_CUDA_API ssm_cuda_status ssm_cuda_deferred_update(const ssm_cuda_context* context,
                                                      const ssm_cuda_deferred_args* args);

SSM_CUDA_API ssm_cuda_status ssm_cuda_fold_ring_workspace(const ssm_cuda_context* context,
                                                          const ssm_cuda_fold_args* args,
                                                          size_t* bytes);
SSM_CUDA_API ssm_cuda_status ssm_cuda_fold_ring(const ssm_cuda_context* context,
                                                const ssm_cuda_fold_args* args);

SSM_CUDA_API ssm_cuda_status ssm_cuda_mamba2_step_workspace(const ssm_cuda_context* context,
                                                            const ssm_cuda_mamba2_step_args* args,
                                                            size_t* bytes);
SSM_CUDA_API ssm_cuda_status ssm_cuda_mamba2_step(const ssm_cuda_context* context,
                                                  const ssm_cuda_mamba2_step_args* args);

SSM_CUDA_API ssm_cuda_status ssm_cuda_mamba3_update_workspace(const ssm_cuda_context* context,
                                                              const ssm_cuda_mamba3_args* args,
                                                              size_t* bytes);
SSM_CUDA_API ssm_cuda_status ssm_cuda_mamba3_update(const ssm_cuda_context* context,
                                                    const ssm_cuda_mamba3_args* args);

SSM_CUDA_API ssm_cuda_status ssm_cuda_s5_update_workspace(const ssm_cuda_context* context,
                                                          const ssm_cuda_s5_args* args,
                                                          size_t* bytes);
SSM_CUDA_API ssm_cuda_status ssm_cuda_s5_update(const ssm_cuda_context* context,
                                                const ssm_cuda_s5_args* args);

SSM_CUDA_API ssm_cuda_status ssm_cuda_chunk_readout_workspace(const ssm_cuda_context* context,
                                                              const ssm_cuda_readout_args* args,
                                                              size_t* bytes);
SSM_CUDA_API ssm_cuda_status ssm_cuda_chunk_readout(const ssm_cuda_context* context,
                                                    const ssm_cuda_readout_args* args);

SSM_CUDA_API ssm_cuda_status ssm_cuda_rms_norm_workspace(const ssm_cuda_context* context,
                                                         const ssm_cuda_norm_args* args,
                                                         size_t* bytes);
SSM_CUDA_API ssm_cuda_status ssm_cuda_rms_norm(const ssm_cuda_context* context,
                                               const ssm_cuda_norm_args* args);

/* Why this thread's last call of an operator's function failed, or "". It lasts until the next. */
SSM_CUDA_API const char* ssm_cuda_last_error(void);

/* Such as "0.1.0". */
SSM_CUDA_API const char* ssm_cuda_version(void);

/* Whether the library was built with the CUDA kernels. */
SSM_CUDA_API int32_t ssm_cuda_has_cuda(void);

#ifdef __cplusplus
}
#endif

#endif /* SSM_CUDA_H_ */
