// Has ggml call a variant library's functions in place of its own, and its own again, while a model stays loaded.
//
// One file of ggml calls another through a table of addresses that the dynamic linker fills. We write to that table.
#pragma once

#include "settings.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

class redirection {
  public:
    // Where several of them define a function, the last counts. With none, the build is as it was.
    void take(const std::vector<std::string> & paths) {
        for (auto entry = replaced.rbegin(); entry != replaced.rend(); ++entry) {
            write(entry->address, entry->original);
        }
        replaced.clear();
        variants.clear();
        for (const std::string & path : paths) {
            variants.push_back(dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL));
            require(variants.back(), dlerror());
        }
        for (void * variant : variants) {
            const size_t before = replaced.size();
            for (const link_map * caller = first_library(); caller; caller = caller->l_next) {
                if (strstr(caller->l_name, "/libggml") || is_variant(caller)) {
                    redirect(caller, variant);
                }
            }
            require(replaced.size() > before, "the build calls no function of the knob's file from another file");
        }
    }

  private:
    struct entry {
        void ** address;
        void * original;
    };

    std::vector<void *> variants;
    std::vector<entry> replaced;

    static const link_map * map_of(void * library) {
        link_map * map = nullptr;
        dlinfo(library, RTLD_DI_LINKMAP, &map);
        return map;
    }

    static const link_map * first_library() {
        return map_of(dlopen(nullptr, RTLD_LAZY));
    }

    bool is_variant(const link_map * library) const {
        return std::any_of(variants.begin(), variants.end(), [&](void * one) { return map_of(one) == library; });
    }

    static ElfW(Xword) dynamic_value(const link_map * library, const ElfW(Sxword) tag) {
        for (const ElfW(Dyn) * one = library->l_ld; one->d_tag != DT_NULL; ++one) {
            if (one->d_tag == tag) {
                return one->d_un.d_val;
            }
        }
        return 0;
    }

    // Null unless `variant` itself defines a function of that name.
    static void * own_function(void * variant, const char * name) {
        void * address = dlsym(variant, name);
        Dl_info place;
        void * symbol = nullptr;
        const bool is_own = address && dladdr1(address, &place, &symbol, RTLD_DL_SYMENT) && symbol &&
                            strcmp(place.dli_fname, map_of(variant)->l_name) == 0;
        return is_own && ELF64_ST_TYPE(((const ElfW(Sym) *)symbol)->st_info) == STT_FUNC ? address : nullptr;
    }

    static void write(void ** address, void * function) {
        const uintptr_t page = sysconf(_SC_PAGESIZE);
        require(mprotect((void *)(uintptr_t(address) / page * page), page, PROT_READ | PROT_WRITE) == 0,
                "the system forbids to redirect a library's calls");
        *address = function;
    }

    void redirect(const link_map * caller, void * variant) {
        const auto * symbols = (const ElfW(Sym) *)dynamic_value(caller, DT_SYMTAB);
        const char * names = (const char *)dynamic_value(caller, DT_STRTAB);
        for (const auto & [table, bytes] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
            const auto * first = (const ElfW(Rela) *)dynamic_value(caller, table);
            for (const auto * one = first; one < first + dynamic_value(caller, bytes) / sizeof(*one); ++one) {
                const size_t symbol = ELF64_R_SYM(one->r_info);
                if (void * function = symbol ? own_function(variant, names + symbols[symbol].st_name) : nullptr) {
                    void ** address = (void **)(caller->l_addr + one->r_offset);
                    replaced.push_back({address, *address});
                    write(address, function);
                }
            }
        }
    }
};
