// Becomes the real program of llama.cpp's CPU build, with the clock of the library that it has been given.
// It first says which build that is and what it was asked, also in the file `starts`.
#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>
#include <string>
#include <unistd.h>

const char * describe_build();

int main(const int argc, char ** argv) {
    std::string words = describe_build();
    for (const char * name : {"HIP_VISIBLE_DEVICES", "GGML_OP_OFFLOAD_MIN_BATCH", "GGML_CUDA_GRAPH_OPT", "MINE"}) {
        words += getenv(name) ? std::string(" ") + name + "=" + getenv(name) : "";
    }
    for (int i = 1; i < argc; ++i) {
        words += std::string(" [") + argv[i] + "]";
    }
    FILE * starts = fopen((std::string(getenv("TMPDIR")) + "/starts").c_str(), "a");
    fprintf(starts, "%s\n", words.c_str());
    fclose(starts);

    Dl_info library;
    dladdr(describe_build(), &library);
    setenv("LD_PRELOAD", library.dli_fname, 1);
    unsetenv("LD_LIBRARY_PATH");
    return execv(REAL, argv);
}
