// Which memory a kernel may use.
//
// The host code tells us of each tensor whose pointer it takes. A launch may use those that it was
// told of since the launch before, and any other that one of its pointers leads to.
#pragma once

namespace opwright {

[[gnu::aligned(128)]] char dynamic_memory[3 * kSharedMargin];

namespace {

enum class Space { Global, Shared, Unchecked };

struct Region {
  uintptr_t begin = 0, end = 0;
  Space space = Space::Global;
  std::string name;
  int owner = kBoth;
  bool has_gaps = false;  // between its elements, as x[::2] has
  size_t itemsize = 0;    // if it is known
  bool is_variable() const { return name.ends_with("__device__ variable"); }
  bool holds(uintptr_t address, size_t bytes) const {
    return address >= begin && address < end && bytes <= end - address;
  }
};

struct Allocation : Region {
  std::optional<WeakStorage> storage;  // none from cudaMalloc
  uint64_t call, launch;               // when it was last seen
  // If it has gaps: each stride in bytes, with its size, from the largest down to a single byte.
  std::vector<std::pair<size_t, size_t>> steps;

  bool has_element_at(uintptr_t address) const {
    if (!holds(address, 1)) return false;
    size_t rest = address - begin;
    return std::ranges::all_of(steps, [&](auto step) {
      return std::exchange(rest, rest % step.first) / step.first < step.second;
    });
  }

  bool exists() const { return still_holds(storage, begin, end); }
};

// A __shared__ variable, or a __constant__ or __device__ array. It has a margin on each side.
struct Variable : Region {
  uint64_t launch = 0;
  uint32_t block = 0;
};

std::vector<Allocation> allocations;
std::map<uintptr_t, Variable> variables;
std::map<uintptr_t, Region> usable;  // in this launch, by address; they do not overlap
uint64_t call_number, launch_number = 1;
size_t static_shared_bytes;             // that this launch has declared so far
std::vector<uintptr_t> shared_windows;  // see ptx.h
char* const dynamic_shared = dynamic_memory + kSharedMargin;

void remember(Allocation seen) {
  // Another view of this memory, from an earlier call, must not make this one look larger.
  std::erase_if(allocations, [&](const Allocation& old) {
    return old.storage && old.begin < seen.end && seen.begin < old.end &&
           (old.call != call_number || !old.exists() ||
            (old.begin == seen.begin && old.end == seen.end && old.steps == seen.steps));
  });
  seen.call = call_number, seen.launch = launch_number;
  allocations.push_back(std::move(seen));
}

void remember(const c10::TensorImpl& tensor, bool on_cpu, const char* name) {
  const bool is_here = tensor.is_cpu() || (tensor.is_cuda() && python.has_gpus);
  if (!tensor.has_storage() || !is_here || tensor.numel() == 0) return;
  Allocation seen;
  seen.steps = {{1, tensor.itemsize()}};
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    const size_t stride = tensor.stride(d) * tensor.itemsize();
    if (stride && tensor.size(d) > 1) seen.steps.emplace_back(stride, tensor.size(d));
  }
  std::ranges::sort(seen.steps);
  size_t bytes = 1;
  bool interleaves = false;
  for (const auto [stride, size] : seen.steps) {
    seen.has_gaps |= stride > bytes, interleaves |= stride < bytes;
    bytes += (size - 1) * stride;
  }
  seen.has_gaps &= !interleaves;
  seen.has_gaps ? void(std::ranges::reverse(seen.steps)) : seen.steps.clear();
  seen.begin = uintptr_t(tensor.data()), seen.end = seen.begin + bytes;
  seen.name =
      text("a tensor of shape ", tensor.sizes(), " and dtype ", tensor.dtype().toScalarType());
  if (name) seen.name = text("`", name, "`, ", seen.name);
  seen.itemsize = tensor.itemsize();
  seen.storage = tensor.storage().getWeakStorageImpl();
  seen.owner = owner_of(tensor, on_cpu);
  if (Use* use = use_of(tensor)) use->owner = seen.owner, use->name = seen.name;
  remember(std::move(seen));
}

const Region& allow(Region region) {
  auto next = usable.lower_bound(region.end);
  while (next != usable.begin() && std::prev(next)->second.end > region.begin) {
    const Region& other = std::prev(next)->second;
    region.begin = std::min(region.begin, other.begin);
    region.end = std::max(region.end, other.end);
    region.has_gaps |= other.has_gaps;
    usable.erase(std::prev(next));
  }
  return usable[region.begin] = region;
}

// Allows each allocation that a pointer in these bytes points into, or to the end of.
void follow_pointers(uintptr_t begin, uintptr_t end) {
  for (uintptr_t at = (begin + 7) / 8 * 8; at + 8 <= end; at += 8) {
    const uintptr_t pointer = *reinterpret_cast<uintptr_t*>(at);
    for (const Allocation& known : allocations) {
      if (known.begin <= pointer && pointer <= known.end && known.exists()) allow(known);
    }
  }
}

void choose_usable_memory(const Launch& launch) {
  usable.clear();
  std::erase_if(allocations, [](auto& old) { return old.launch < launch_number && !old.exists(); });
  for (const Allocation& known : allocations) {
    if (known.launch == launch_number && known.exists()) allow(known);
  }
  follow_pointers(uintptr_t(launch.arguments), uintptr_t(launch.arguments) + launch.argument_bytes);
  const auto dynamic = uintptr_t(dynamic_shared);
  Variable& variable = variables[dynamic];
  variable = {{dynamic, dynamic + launch.config.shared_bytes, Space::Shared,
               "the dynamic shared memory that the launch asked for"}};
}

const Variable* variable_near(uintptr_t address) {
  const auto next = variables.upper_bound(address + kSharedMargin);
  if (next == variables.begin()) return nullptr;
  const Variable& variable = std::prev(next)->second;
  return address < variable.end + kSharedMargin ? &variable : nullptr;
}

// The region that holds these bytes, or else null.
const Region* find_region(uintptr_t address, size_t bytes) {
  if (auto next = usable.upper_bound(address); next != usable.begin()) {
    if (const Region& region = (--next)->second; region.holds(address, bytes)) return &region;
  }
  if (const Region* variable = variable_near(address)) {
    return variable->holds(address, bytes) ? variable : nullptr;
  }
  // The kernel's library holds its constants and its __device__ variables, and ours the lanes'
  // exchanges. Both are mapped in whole pages.
  const void* memory = reinterpret_cast<void*>(address);
  const bool ours = same_library(memory, first_threads);
  if (!ours && !same_library(memory, reinterpret_cast<const void*>(running->run))) return nullptr;
  return &allow({address & ~uintptr_t{4095}, ((address + bytes - 1) | 4095) + 1,
                 ours ? Space::Unchecked : Space::Global, "a __device__ variable"});
}

// An access in a report, for its picture. reports.py takes it out of the text.
std::string drawn(const Region& region, uintptr_t address, size_t bytes, uint32_t block,
                  unsigned thread, const char* verb, unsigned pass = 0) {
  const uint64_t number = reversed ? first_block - (block - 1) : first_block + (block - 1);
  if (region.name == "a __device__ variable") return "";  // whose start we do not know
  return text("<[", region.name, "|", *verb ? who(block, thread) + " " + verb : "", "|",
              region.begin, " ", region.end - region.begin, " ",
              region.itemsize || *verb ? region.itemsize : bytes, " ", intptr_t(address), " ",
              bytes, " ", number, " ", thread, " ", pass, "]>");
}

// Says where the running thread's access lies, if find_region() has refused it.
std::string describe_stray(uintptr_t address, size_t bytes, const char* verb) {
  if (address < 4096) return "through a null pointer";
  for (const Allocation& known : allocations) {
    if (known.holds(address, 1) && !known.exists()) {
      return text("in ", known.name, " that has been freed. Keep a tensor in a variable for as ",
                  "long as its pointer is in use");
    }
  }
  const auto distance = [=](const Region& region, uintptr_t shift = 0) {
    const uintptr_t at = address + shift;
    return at < region.begin ? region.begin - at : at < region.end ? 0 : at - region.end + 1;
  };
  const auto place = [=](const Region& region) {
    return text("at byte ", intptr_t(address - region.begin), " of ", region.name, ", which has ",
                region.end - region.begin, " bytes",
                drawn(region, address, bytes, block_number, current, verb));
  };
  if (const Region* variable = variable_near(address)) return place(*variable);

  const Region* nearest = nullptr;
  for (const auto& [begin, region] : usable) {
    for (uintptr_t size = 1; size <= 16; size *= 2) {
      if (distance(region, size << 32) < 4096 && region.end - begin > (size << 31)) {
        return place(region) + ". That is 2**32 elements too low: a 32-bit index has overflowed";
      }
    }
    if (region.space != Space::Global) continue;
    if (!nearest || distance(region) < distance(*nearest)) nearest = &region;
  }
  const std::string outside = "outside every tensor that the kernel was given";
  if (!nearest) return outside;
  if (distance(*nearest) <= 4096) return place(*nearest);
  return text(outside, ". An index is wrong, or the pointer is to the host's memory. Counted from ",
              "the nearest tensor, it is ", place(*nearest));
}

}  // namespace
}  // namespace opwright
