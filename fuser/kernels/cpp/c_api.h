/* The library's C interface, which fuser/kernels/library.py mirrors.
 *
 * A function that returns text returns null on success, and otherwise a sentence that stays valid until
 * the same thread next calls the library. `isa` is the name of an instruction set. */
#pragma once

#include <stdint.h>

#ifdef _WIN32
#define FUSER_EXPORT __declspec(dllexport)
#else
#define FUSER_EXPORT __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum { FUSER_ABI_VERSION = 1 };

typedef struct {
  int64_t m, n, k, bits, block_size;
  int64_t zero_point;   /* 0 none, 1 packed, 2 float, 3 none but a codebook */
  int64_t scale_type;   /* 0 float32, 1 float16, 2 bfloat16 */
  int64_t element_type; /* of the activations and the result: 0 float32, 1 float16 */
  int64_t accuracy;     /* 0 exact, 1 int16, 2 int8 */
  float codebook[16];   /* read only if zero_point is 3 */
} FuserProblem;

typedef struct {
  int64_t algorithm; /* 0 stream, 1 panel, -1 to have it chosen */
  int64_t split_k;   /* 0 to have it chosen */
} FuserPlan;

typedef struct {
  int64_t panel_rows[3];
  int64_t split_depth;
} FuserTuning;

FUSER_EXPORT int fuser_abi_version(void);
FUSER_EXPORT const char* fuser_check_isa(const char* isa);
FUSER_EXPORT const char* fuser_default_isa(const char** isa);
FUSER_EXPORT const char* fuser_get_tuning(const char* isa, FuserTuning* tuning);

/* For the whole process, operators included. Null restores the shipped defaults. */
FUSER_EXPORT const char* fuser_set_tuning(const char* isa, const FuserTuning* tuning);

/* Fills in what `plan` leaves open. */
FUSER_EXPORT const char* fuser_plan(const char* isa, const FuserProblem* problem, FuserPlan* plan);

/* result [m, n] = activations [m, k] times the tiled weight, plus bias [n] unless that is null. */
FUSER_EXPORT const char* fuser_matmul(const char* isa, const FuserProblem* problem, const FuserPlan* plan,
                                      const void* activations, const uint8_t* weight, int64_t weight_bytes,
                                      const float* bias, void* result, int64_t threads);

#ifdef __cplusplus
}
#endif
