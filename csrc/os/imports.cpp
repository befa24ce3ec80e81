#include "os/imports.h"

#include <link.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <limits>

#include "os/os.h"

namespace ebbtide::os {
namespace {

// NOLINTBEGIN(performance-no-int-to-ptr): the loader gives addresses as numbers

// What a library's dynamic section says about its imports.
struct DynamicSection {
  explicit DynamicSection(const dl_phdr_info& library) : base(library.dlpi_addr) {
    for (const auto& segment : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
      if (segment.p_type != PT_DYNAMIC) continue;
      const auto* entry = reinterpret_cast<const Elf64_Dyn*>(base + segment.p_vaddr);
      for (; entry->d_tag != DT_NULL; ++entry) values[entry->d_tag] = entry->d_un.d_val;
    }
  }

  Elf64_Xword value(Elf64_Sxword tag) const { return values.contains(tag) ? values.at(tag) : 0; }

  // glibc adds the base to these in place, where the section is writable.
  template <typename Item>
  const Item* table(Elf64_Sxword tag) const {
    const Elf64_Addr address = value(tag);
    return reinterpret_cast<const Item*>(address != 0 && address < base ? address + base : address);
  }

  std::span<const Elf64_Rela> relocations(Elf64_Sxword tag, Elf64_Sxword size_tag) const {
    return {table<Elf64_Rela>(tag), value(size_tag) / sizeof(Elf64_Rela)};
  }

  Elf64_Addr base;
  std::map<Elf64_Sxword, Elf64_Xword> values;
};

// Whether one of the library's segments of that type holds the address. The loader protects only
// the whole pages up to the end of PT_GNU_RELRO.
bool lies_in(const dl_phdr_info& library, Elf64_Word type, const void* address) {
  return std::ranges::any_of(std::span(library.dlpi_phdr, library.dlpi_phnum), [&](auto& segment) {
    const auto start = static_cast<Bytes>(library.dlpi_addr + segment.p_vaddr);
    const Bytes end = start + static_cast<Bytes>(segment.p_memsz);
    return segment.p_type == type && start <= address_of(address) &&
           address_of(address) < (type == PT_GNU_RELRO ? round_down(end, page_size()) : end);
  });
}

// Has the kernel add nothing to the word, atomically, which fails where a store would.
bool is_writable(void* word) {
  int unused = 0;
  return syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, nullptr, word,
                 FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0)) >= 0;
}

bool try_store(const dl_phdr_info& library, void** slot, void* value) {
  const bool is_protected = lies_in(library, PT_GNU_RELRO, slot);
  const Span page = whole_pages({reinterpret_cast<std::byte*>(slot), 1});
  const auto set_access = [&](int access) {
    return syscall(SYS_mprotect, page.data, page.size, access) == 0;
  };
  // Until the loader has protected such a page, it is still at work there.
  if (is_protected == is_writable(slot)) return false;
  if (is_protected && !set_access(PROT_READ | PROT_WRITE)) return false;
  __atomic_store_n(slot, value, __ATOMIC_SEQ_CST);
  if (is_protected) set_access(PROT_READ);
  return true;
}

}  // namespace

std::vector<ImportTables::Slot> ImportTables::find_slots(const dl_phdr_info& library) const {
  const DynamicSection dynamic(library);
  const auto* symbols = dynamic.table<Elf64_Sym>(DT_SYMTAB);
  const auto* names = dynamic.table<char>(DT_STRTAB);
  std::vector<Slot> slots;
  if (symbols == nullptr || names == nullptr) return slots;
  // Relative relocations come first, and imports come before the hashed symbols. Skipping the rest
  // spares reading tens of MiB of torch's tables.
  const auto* hashes = dynamic.table<Elf32_Word>(DT_GNU_HASH);
  const bool sorted = hashes != nullptr && library.dlpi_name[0] != '\0' && hashes[1] > 1;
  const Elf64_Xword imports = sorted ? hashes[1] : std::numeric_limits<Elf64_Xword>::max();
  const auto of_data = dynamic.relocations(DT_RELA, DT_RELASZ);
  for (const auto table : {of_data.subspan(std::min(dynamic.value(DT_RELACOUNT), of_data.size())),
                           dynamic.relocations(DT_JMPREL, DT_PLTRELSZ)}) {
    for (const Elf64_Rela& relocation : table) {
      const Elf64_Xword index = ELF64_R_SYM(relocation.r_info);
      if (index == 0 || index >= imports || symbols[index].st_shndx != SHN_UNDEF) continue;
      for (const Replacement& replacement : replacements_) {
        if (std::strcmp(names + symbols[index].st_name, replacement.name) != 0) continue;
        slots.push_back({.address = reinterpret_cast<void**>(dynamic.base + relocation.r_offset),
                         .replacement = &replacement,
                         .is_canonical = symbols[index].st_value != 0});
      }
    }
  }
  return slots;
}

// NOLINTEND(performance-no-int-to-ptr)

// The loader calls this with its lock held, so the library cannot be unloaded meanwhile.
void ImportTables::replace_in(const dl_phdr_info& library, Outcome& outcome) {
  if (std::exchange(unloads_, library.dlpi_subs) != library.dlpi_subs) slots_.clear();
  auto known = slots_.find(library.dlpi_phdr);
  if (known == slots_.end()) known = slots_.emplace(library.dlpi_phdr, find_slots(library)).first;
  for (const auto& [address, replacement, is_canonical] : known->second) {
    const void* const present = __atomic_load_n(address, __ATOMIC_SEQ_CST);
    if (present == replacement->substitute) continue;
    // An import that is yet to be bound lazily leads back into its own library.
    const bool is_plain = present == replacement->original || lies_in(library, PT_LOAD, present);
    const bool done =
        is_plain && !is_canonical && try_store(library, address, replacement->substitute);
    outcome.changed = outcome.changed || done;
    outcome.complete = outcome.complete && done;
  }
}

ImportTables::Outcome ImportTables::replace() {
  std::pair<ImportTables*, Outcome> state{this, {}};
  const auto visit = [](dl_phdr_info* library, std::size_t /*size*/, void* data) noexcept {
    auto& [tables, outcome] = *static_cast<decltype(state)*>(data);
    try {
      tables->replace_in(*library, outcome);
    } catch (const std::bad_alloc&) {
      outcome.complete = false;
    }
    return 0;
  };
  dl_iterate_phdr(visit, &state);
  return state.second;
}

}  // namespace ebbtide::os
