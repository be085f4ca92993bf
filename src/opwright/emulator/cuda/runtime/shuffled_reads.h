// One lane reads some bytes, the warp does a shuffle or a vote, and another lane writes them. That
// is sound only if the value that was read goes into the shuffle, as in a reduction in place.
//
// To find out, the launch runs again with garbage for what was read. If that changes a result,
// but no value in a shuffle before the write, then no shuffle had to wait for the read.
#pragma once

namespace opwright {
namespace {

uint64_t shuffled;  // a hash of all values that lanes have exchanged in this run

struct DoubtfulRead {
  Access access;
  Trace trace;
  uintptr_t address;
  Fault fault;
  uint64_t shuffled, accesses;  // as they were at the write
};

// One for each place in the code, and each distance from the reading lane to the writing one. A
// loop may read its own element and its neighbours', and shuffle only some of them.
std::map<std::pair<Trace, int>, DoubtfulRead> doubtful_reads;
std::vector<const DoubtfulRead*> tried_reads;  // those that get garbage in this run
char garbage_byte;
bool shuffles_are_the_same;             // up to its write
std::pair<char*, std::string> covered;  // the bytes that the garbage stands in for

void uncover() {
  if (char* memory = std::exchange(covered.first, nullptr)) {
    covered.second.copy(memory, covered.second.size());
  }
}

// Called just before each read of a run that has `tried_reads`.
void cover_with_garbage(uintptr_t address, size_t bytes, const Trace& trace) {
  uncover();
  const auto is_this_one = [&](const DoubtfulRead* read) {
    const Access& a = read->access;
    return a.block == block_number && a.time == now && a.thread == current &&
           read->address - address < bytes && read->trace == trace;
  };
  if (std::ranges::none_of(tried_reads, is_this_one)) return;
  const Busy busy;
  covered.first = reinterpret_cast<char*>(address);
  covered.second.assign(covered.first, bytes);
  std::memset(covered.first, garbage_byte, bytes);
}

void note_exchange(const Exchange& exchange) {
  for (const uint64_t value : exchange.values) {
    shuffled = std::rotl(shuffled, 29) * 0x9e3779b97f4a7c15 + value + 1;
  }
  shuffles_are_the_same |= !tried_reads.empty() && tried_reads[0]->shuffled == shuffled;
}

}  // namespace
}  // namespace opwright
