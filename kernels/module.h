// What a module and the harness know of each other.
#pragma once

// Finds a kernel among some of a table's, as mt_row_entry does.
using mt_find_row = void * (*)(int type, int J, bool fallback, bool fused);

// Defined by table.cu. A part that is tuned goes before stock's, which may have other kernels for the same J.
bool mt_add_part(mt_find_row find, bool is_tuned);

extern "C" {

// Defined by the harness. The overlay's launch_mul_mat_q calls it with what it is about to launch.
void mt_note_launch(int J, bool fallback, int nthreads, int occupancy, int I, bool stream_k, int shared_bytes);

// The same for a number that a knob decides, whether upstream, a patch or the candidate has set it.
void mt_note(const char * tag, int value);

// Defined by the harness. The candidate's number, or 0 if it leaves that to upstream.
int mt_number(const char * tag);

// Defined by every module of MMQ: launch_mul_mat_q for that key, or null.
void * mt_row_entry(int type, int J, bool fallback, bool fused);

// Defined by a module of one type's whole table: its ggml_cuda_mul_mat_q.
void * mt_table_entry();
}
