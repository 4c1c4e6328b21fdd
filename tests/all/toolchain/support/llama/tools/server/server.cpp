// Says which patches the library beside it has, and what it was asked.
#include <cstdio>

void print_patches();

int main(const int argc, char ** argv) {
    print_patches();
    for (int i = 1; i < argc; ++i) {
        printf("[%s]", argv[i]);
    }
}
