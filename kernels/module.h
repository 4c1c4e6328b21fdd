// What a module and the harness know of each other.
#pragma once

// Finds a kernel among some of a table's, as mt_row_entry does.
using mt_find_row = void * (*)(int type, int J, bool fallback, bool fused);

// Defined by table.cu. A part that is tuned goes before stock's, which may have other kernels for the same J.
bool mt_add_part(mt_find_row find, bool is_tuned);

extern "C" {

// Defined by the harness. The overlay's launch_mul_mat_q calls it with what it is about to launch.
void mt_note_launch(int J, bool fallback, int nthreads, int occupancy, int I, bool stream_k, int shared_bytes);

// The same for MMVQ.
void mt_note_block(int warps, int rows);

// The same for dequantize.patch. It returns its argument.
int mt_note_dequantize_blocks(int blocks);

// Defined by the harness. Whether this is the candidate's block of MMVQ, which is then about to be launched.
bool mt_takes_block(int warps, int rows);

// Defined by the harness, for the places in upstream's code where a lever lets the candidate set a number.
int mt_stream_k_blocks();
int mt_dequantize_blocks();

// Defined by every module of MMQ: launch_mul_mat_q for that key, or null.
void * mt_row_entry(int type, int J, bool fallback, bool fused);

// Defined by a module of one type's whole table: its ggml_cuda_mul_mat_q.
void * mt_table_entry();
}
