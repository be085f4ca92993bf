// Streams, and the copies and memsets on them.
#pragma once

namespace opwright {

// It is not the null stream, so that a launch that names no stream can be told apart. gpu.py gives
// Python the same numbers.
cudaStream_t& current_stream(int device) {
  thread_local std::map<int, cudaStream_t> streams;
  if (device < 0) device = current_device();
  return streams.try_emplace(device, reinterpret_cast<cudaStream_t>(256 + device)).first->second;
}

void wait_for_gpu() {
  if (call) call->has_waited = true;
}

void refuse(const char* kind, const char* detail) {
  throw std::runtime_error(python.report_fatal(kind, "", (detail + where_in_host_code()).c_str()));
}

void transfer(const Transfer& transfer, int byte) {
  // The host may fetch what it has waited for, and fill memory of its own that PyTorch never uses.
  const Use* target = use_at(uintptr_t(transfer.to));
  const bool is_ordered =
      transfer.way == Transfer::ToHost
          ? !call || call->has_waited
          : transfer.way == Transfer::BlockingFromHost && !(target && target->storage);
  if (transfer.stream != current_stream() && !is_ordered) {
    python.report("transfer", transfer.name, where(transfer.site).c_str());
  }
  for (const void* address : {transfer.to, transfer.from}) {
    const Use* use = use_at(uintptr_t(address));
    if (use && transfer.bytes > use->end - uintptr_t(address)) {
      refuse("out_of_bounds", text(transfer.name, " is given ", transfer.bytes, " bytes, but only ",
                                   use->end - uintptr_t(address), " are left of ", use->name)
                                  .c_str());
    }
    if (use && use->owner == kHost && !transfer.from) {
      refuse("wrong_device",
             text(transfer.name, " is given ", use->name, " that is on the CPU").c_str());
    }
  }
  // Like a launch, it touches only the end of a huge tensor, whose other pages then take no memory.
  const size_t bytes = python.far_end ? std::min<size_t>(transfer.bytes, 1 << 26) : transfer.bytes;
  const size_t skipped = transfer.bytes - bytes;
  void* to = static_cast<char*>(const_cast<void*>(transfer.to)) + skipped;
  if (transfer.from) {
    std::memmove(to, static_cast<const char*>(transfer.from) + skipped, bytes);
  } else {
    std::memset(to, byte, bytes);
  }
}

}  // namespace opwright
