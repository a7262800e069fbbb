// Random numbers. The state is a seed and an offset, the layout that DTensor expects of an accelerator.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "memory.h"

namespace sim {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::Device device)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  // Returns the CPU generator for one kernel, and moves on.
  at::Generator next() {
    std::lock_guard lock(mutex_);
    state_.offset += 4;
    // The CPU generator keeps 32 bits of its seed, so every bit has to reach those (splitmix64's finaliser).
    uint64_t mixed = state_.seed * 0xD1342543DE82EF95 + state_.offset * 0x9E3779B97F4A7C15;
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB;
    return at::detail::createCPUGenerator(mixed ^ (mixed >> 31));
  }

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(State));
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "sim's RNG state is 16 bytes long, not ", bytes.numel(), ".");
    std::memcpy(&state_, bytes.data(), sizeof(State));
  }

 private:
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  };

  Generator* clone_impl() const override {
    auto* copy = new Generator(device_);
    copy->state_ = state_;
    return copy;
  }

  State state_;
};

inline const at::Generator& default_generator(c10::Device device) {
  static const auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (c10::DeviceIndex index = 0; index < device_count; ++index) {
      all->push_back(at::make_generator<Generator>(c10::Device(kSim, index)));
    }
    return all;
  }();
  return generators[resolve(device).index()];
}

// Turns an operator's `generator` argument into the one for its CPU kernel.
inline at::Generator host_generator(const c10::IValue& given, c10::Device device) {
  at::Generator generator = given.isNone() ? default_generator(device) : given.toGenerator();
  TORCH_CHECK(generator.device().type() == kSim, "Expected a 'sim' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<Generator>()->next();
}

}  // namespace sim
