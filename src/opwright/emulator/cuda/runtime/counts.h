// Counts a launch's traffic to global and shared memory, for counts.py.
//
// A GPU runs one load or store for a whole warp, as one request. Here the lanes run one after
// another, each until it must wait. So a request is put together afterwards, from the accesses that
// they made in the same place, in the same turn of each loop round it.
#pragma once

namespace opwright {

[[gnu::visibility("default")]] bool counting;

namespace {

constexpr uintptr_t kSectorBytes = 32, kWidestAccess = 16, kBanks = 32, kBankBytes = 4;

struct Touch {
  uint64_t request;  // the place, and then a number
  uintptr_t address;
  uint32_t block;
  uint16_t thread;
  uint8_t width, pass;  // through the banks, that serves it
  auto operator<=>(const Touch&) const = default;
};

struct Cost {
  uint64_t transactions, least;
};

// These take the touches of one request, in the order of their addresses.
Cost global_cost(std::span<Touch> touches) {
  uint64_t sectors = 0, bytes = 0, end = 0;
  for (const Touch& touch : touches) {
    sectors += !end || touch.address / kSectorBytes != (end - 1) / kSectorBytes;
    const uintptr_t next = std::max(end, touch.address + touch.width);
    bytes += next - std::max(end, touch.address), end = next;
  }
  return {sectors, (bytes + kSectorBytes - 1) / kSectorBytes};
}

// Accesses of 8 or 16 bytes are served to a half or a quarter of the warp at a time. A load is
// served to twice as many if each lane has the address of the lane 1 away, or each that of the lane
// 2 away.
unsigned lanes_served_together(std::span<const Touch> touches, bool is_load) {
  uintptr_t addresses[kWarpSize] = {}, width = kBankBytes;
  for (const Touch& touch : touches) {
    addresses[touch.thread % kWarpSize] = touch.address;
    width = std::max<uintptr_t>(width, touch.width);
  }
  const auto are_paired = [&](unsigned distance) {
    return std::ranges::all_of(touches, [&](const Touch& touch) {
      const uintptr_t other = addresses[touch.thread % kWarpSize ^ distance];
      return !other || other == touch.address;
    });
  };
  return kBanks * kBankBytes / width * (is_load && (are_paired(1) || are_paired(2)) ? 2 : 1);
}

// In one pass a bank gives one word, to all lanes that want it.
Cost shared_cost(std::span<Touch> touches, bool is_load) {
  Cost cost{};
  const unsigned group = lanes_served_together(touches, is_load);
  for (unsigned first = 0; first < kWarpSize; first += group) {
    uintptr_t last_word[kBanks] = {};
    unsigned words[kBanks] = {}, passes = 0;
    for (Touch& touch : touches) {
      if (touch.thread % kWarpSize - first >= group) continue;
      const uintptr_t begin = touch.address / kBankBytes;
      for (uintptr_t word = begin; word * kBankBytes < touch.address + touch.width; ++word) {
        words[word % kBanks] += std::exchange(last_word[word % kBanks], word) != word;
        passes = std::max(passes, words[word % kBanks]);
      }
      touch.pass = cost.transactions + words[begin % kBanks] - 1;
    }
    cost.transactions += passes, cost.least += passes > 0;
  }
  return cost;
}

// For one place in the code, one space and one kind of access.
struct Tally {
  Trace trace;
  uint64_t accesses, bytes, requests;
  Cost total, highest;
  std::vector<Touch> worst, first;  // the request that wastes most, and the first threads' first

  void add(std::span<Touch> request, Cost cost) {
    requests += 1, accesses += request.size();
    total.transactions += cost.transactions, total.least += cost.least;
    if (worst.empty() || cost.transactions - cost.least > highest.transactions - highest.least) {
      worst.assign(request.begin(), request.end()), highest = cost;
    }
    for (const Touch& touch : request) {
      bytes += touch.width;
      if (first.size() == kWarpSize) continue;
      const auto is_its = [&](auto& t) {
        return t.thread == touch.thread && t.block == touch.block;
      };
      if (std::ranges::none_of(first, is_its)) first.push_back(touch);
    }
  }
};

constexpr uint32_t kShared = 1 << 16, kStore = 1 << 17;  // with a trace's number, these are a place
std::map<uint32_t, Tally> tallies;
// These are about the warp that is running, since its lanes last waited.
std::vector<Touch> touched;
std::unordered_map<uint64_t, uint32_t> requests;  // the number of each, in the order of their start
std::unordered_map<uint64_t, uint32_t> visits;    // of each place and loop, by the thread `visitor`
unsigned visitor;

uint64_t mixed(uint64_t a, uint64_t b) {
  a = (std::rotl(a, 23) + b) * 0x9e3779b97f4a7c15;
  return a ^ a >> 32;
}

// The same number for each lane that comes here for the nth time in the same turn of the loops.
uint64_t visit(uint64_t place) {
  if (std::exchange(visitor, current) != current) visits.clear();
  const uint64_t here = mixed(self().turn, place);
  return mixed(here, ++visits[here]);
}

// For the structs that are about to be copied. An alignment of 0 is that of their members.
std::array<std::pair<uintptr_t, size_t>, 2> alignments;

void note_alignment(uintptr_t address, size_t alignment) {
  alignments = {{{address, alignment}, alignments[0]}};
}

// A struct moves in pieces as wide as its alignment: a float3 in three, and eight floats in two.
size_t width_of(uintptr_t address, size_t bytes, const Region& region) {
  size_t widest = kWidestAccess;
  for (auto& [start, alignment] : alignments) {
    if (start != address) continue;
    widest |= alignment                                      ? alignment
              : region.itemsize == 1 || region.itemsize == 2 ? region.itemsize
                                                             : 4;
    start = 0;
    break;
  }
  return size_t{1} << std::countr_zero(address | bytes | widest);
}

[[gnu::noinline]] void count_access(uintptr_t address, size_t bytes, const Access& access,
                                    const Trace& trace) {
  const Busy busy;
  const Region* region = bytes ? find_region(address, bytes) : nullptr;
  if (!region || region->is_variable()) return;  // it may as well be a constant
  const uint8_t width = width_of(address, bytes, *region);
  const auto count_at = [&](uint64_t place) {
    tallies[place].trace = trace;
    for (uintptr_t at = address; at != address + bytes; at += width) {
      const uint32_t number = requests.try_emplace(visit(place), requests.size()).first->second;
      touched.push_back({place << 32 | number, at, block_number, uint16_t(current), width});
    }
  };
  const uint32_t place = access.trace | kShared * (region->space == Space::Shared);
  if (access.kind < Kind::Write) count_at(place);
  if (access.kind >= Kind::Atomic) count_at(place | kStore);
}

void forget_touches() {
  touched.clear();
  if (!requests.empty()) requests = {};
  if (!visits.empty()) visits = {};
}

// Each lane of a warp has run as far as it can.
void count_turn() {
  std::sort(touched.begin(), touched.end());
  for (auto begin = touched.begin(), end = begin; begin != touched.end(); begin = end) {
    end = std::find_if(begin, touched.end(), [&](auto& t) { return t.request != begin->request; });
    const std::span request(begin, end);
    const uint32_t place = begin->request >> 32;
    tallies[place].add(
        request, place & kShared ? shared_cost(request, !(place & kStore)) : global_cost(request));
  }
  forget_touches();
}

std::string drawn(std::span<const Touch> touches) {
  std::string all;
  for (const Touch& touch : touches) {
    if (const Region* region = find_region(touch.address, 1)) {
      all += drawn(*region, touch.address, touch.width, touch.block, touch.thread, "", touch.pass);
    }
  }
  return all;
}

// A record for the launch, and one for each place. Call this before the launch is run again.
std::string take_counts() {
  std::string records = text(where(Trace{kernel_address}), "\x1f", triple(gridDim),
                             triple(blockDim), running->config.shared_bytes);
  for (const auto& [place, t] : std::exchange(tallies, {})) {
    records += text("\x1e", where(t.trace), "\x1f", place & kShared ? "shared " : "global ",
                    place & kStore ? "store " : "load ", t.total.transactions, " ", t.total.least,
                    " ", t.requests, " ", t.accesses, " ", t.bytes, "\x1f", drawn(t.worst), "\x1f",
                    drawn(t.first));
  }
  forget_touches();
  return records;
}

}  // namespace

uint64_t enter_turn(unsigned loop) {
  if (!in_kernel()) return 0;
  const Busy busy;
  return std::exchange(self().turn, visit(uint64_t{loop} << 32));
}

void leave_turn(uint64_t outer) {
  if (in_kernel()) self().turn = outer;
}

}  // namespace opwright
