// For the length of a launch: a crash in the kernel becomes a fault, and Ctrl-C ends it.
#pragma once

namespace opwright {
namespace {

// SIGALRM is how time limits, such as pytest-timeout's, are usually made.
constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGINT, SIGALRM};
struct sigaction earlier_handlers[NSIG];
pthread_t launching_thread;
std::optional<Trace> interrupted_at;
constexpr const char* kDividesByZero = " divides an integer by zero";

bool is_interruption(int signal) {
  return signal == SIGINT || signal == SIGALRM;
}

Trace trace_of([[maybe_unused]] const ucontext_t* context) {
#if defined(__linux__) && defined(__x86_64__)
  const auto& registers = context->uc_mcontext.gregs;
  return trace_from(registers[REG_RIP] + 1, registers[REG_RBP]);
#elif defined(__linux__) && defined(__aarch64__)
  return trace_from(context->uc_mcontext.pc + 1, context->uc_mcontext.regs[29]);
#else
  return {};
#endif
}

void on_signal(int signal, siginfo_t*, void* context) {
  const bool ours = pthread_equal(pthread_self(), launching_thread);
  if (is_interruption(signal)) {
    if (!ours) return void(pthread_kill(launching_thread, signal));
    interruption = signal;
    if (busy) return;
    stop(), interrupted_at = trace_of(static_cast<ucontext_t*>(context));
    _longjmp(scheduler, 1);
  }
  if (!ours || busy) {  // not the kernel's doing: it will happen again, for the earlier handler
    return void(sigaction(signal, &earlier_handlers[signal], nullptr));
  }
  stop();
  const std::string place = where(trace_of(static_cast<ucontext_t*>(context)));
  if (signal == SIGFPE) fail({"trap", text(who(), kDividesByZero, place)});
  if (signal == SIGILL || signal == SIGTRAP) {
#ifdef __clang__  // see flags.py
    fail({"out_of_bounds", text(who(), " goes past the end of an array, or traps", place)});
#endif
    fail({"trap", text(who(), " reached undefined code, such as a missing `return`", place)});
  }
  fail({"out_of_bounds", text(who(), " crashed. It overran a local array or its stack, or wrote ",
                              "to a constant", place)});
}

class Signals {
 public:
  Signals() {
    static char memory[1 << 18];  // the handler cannot run on a stack that has overflowed
    stack_t stack{};
    stack.ss_sp = memory, stack.ss_size = sizeof memory;
    sigaltstack(&stack, &earlier_stack_);
    launching_thread = pthread_self();
    busy = 1, interruption = 0, interrupted_at.reset();

    struct sigaction action{};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;  // it leaves by a jump
    for (const int signal : kSignals) {
      sigaction(signal, nullptr, &earlier_handlers[signal]);
      const auto handler = earlier_handlers[signal].sa_handler;
      if (is_interruption(signal) && (handler == SIG_DFL || handler == SIG_IGN)) continue;
      sigaction(signal, &action, nullptr);
    }
  }

  ~Signals() {
    for (const int signal : kSignals) sigaction(signal, &earlier_handlers[signal], nullptr);
    sigaltstack(&earlier_stack_, nullptr);
  }

 private:
  stack_t earlier_stack_;
};

}  // namespace
}  // namespace opwright
