// What a module and the harness know of each other.
#pragma once

extern "C" {

// Defined by the harness. The overlay's launch_mul_mat_q calls it with what it is about to launch.
void mt_note_launch(int J, bool fallback, int nthreads, int occupancy, int I, bool stream_k, int shared_bytes);

// Defined by every module: launch_mul_mat_q for that key, or null.
void * mt_row_entry(int type, int J, bool fallback);

// Defined by a module of one type's whole table: ggml_cuda_mul_mat_q.
void * mt_table_entry();
}
