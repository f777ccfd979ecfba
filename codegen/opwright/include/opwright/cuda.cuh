// Runs a formula on a GPU: a kernel for dense operands, one for dense ones of mixed dtypes, one for
// dense rows, and one for all others.
#pragma once

#include <opwright/cuda_mixed.cuh>

#include <optional>
#include <utility>

namespace opwright::cuda {

template <typename Formula, typename Outputs = typename Formula::Outputs,
          typename Inputs = typename Formula::Inputs,
          typename OutputIndices = decltype(indices(Outputs{})),
          typename InputIndices = decltype(indices(Inputs{}))>
struct Launcher;

template <typename Formula, typename... Out, typename... In, size_t... O, size_t... I>
struct Launcher<Formula, Types<Out...>, Types<In...>, std::index_sequence<O...>,
                std::index_sequence<I...>> {
  using Real = typename Formula::Real;
  static constexpr c10::ScalarType kDTypes[] = {kDType<Out>..., kDType<In>...};
  static constexpr int kFirstInput = sizeof...(Out);
  static constexpr int kOperands = sizeof...(Out) + sizeof...(In);
  // The widest operand moves 128 bits at a time.
  static constexpr int kWidth = 16 / std::max({sizeof(Out)..., sizeof(In)...});

  // Operands are picked by a constant index, which keeps them in registers.
  template <size_t kIndex, typename T>
  struct Item {
    T value;
  };
  template <template <typename> class Of>
  struct PerInput : Item<I, Of<In>>... {};
  template <template <typename> class Of>
  struct PerOutput : Item<O, Of<Out>>... {};
  template <size_t kIndex, typename T>
  OPWRIGHT_INLINE static T& at(Item<kIndex, T>& item) {
    return item.value;
  }
  template <size_t kIndex, typename T>
  OPWRIGHT_INLINE static const T& at(const Item<kIndex, T>& item) {
    return item.value;
  }

  struct Arguments {
    Formula formula;
    char* data[kOperands];
    PerInput<Compute> numbers;

    explicit Arguments(const Operands& operands) : formula(operands.attributes) {
      std::copy_n(operands.data, kOperands, data);
      ((at<I>(numbers) = number_as<Compute<In>>(operands.numbers[kFirstInput + I])), ...);
    }
  };

  template <typename T>
  using Packed = Aligned<T, kWidth>;

  template <typename T>
  using Itself = T;
  template <typename T>
  using Wide = Aligned<Compute<T>, kWidth>;

  // Computes kWidth adjacent elements, after it has asked for all its inputs. An input that is
  // `repeated` has one element for them all.
  OPWRIGHT_INLINE static PerOutput<Wide> of_pack(const Arguments& arguments,
                                                 char* const (&places)[kOperands],
                                                 uint64_t repeated) {
    const auto is_repeated = [=](size_t input) { return (repeated >> (kFirstInput + input)) & 1; };
    const auto is_stored = [&](size_t input) { return arguments.data[kFirstInput + input]; };
    PerInput<Packed> packs{};
    PerInput<Itself> singles{};
    ((is_stored(I) && !is_repeated(I)
          ? void(at<I>(packs) = Packed<In>::read(places[kFirstInput + I]))
          : void()),
     ...);
    ((is_repeated(I) ? void(at<I>(singles) = *reinterpret_cast<const In*>(places[kFirstInput + I]))
                     : void()),
     ...);
    PerOutput<Wide> results;
    OPWRIGHT_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) {
      arguments.formula.template apply<Real, bool>(
          (is_stored(I)
               ? cast<Compute<In>>(is_repeated(I) ? at<I>(singles) : at<I>(packs).items[lane])
               : at<I>(arguments.numbers))...,
          at<O>(results).items[lane]...);
    }
    return results;
  }

  template <typename T>
  OPWRIGHT_INLINE static void store_pack(char* place, const Wide<T>& values) {
    if constexpr (std::is_same_v<T, Compute<T>>) {
      values.write(place);
    } else {
      converted<T>(values.items).write(place);
    }
  }

  // Each thread takes kWidth adjacent elements, at a 64-bit offset.
  struct Dense {
    static constexpr int kElements = kWidth;

    Arguments arguments;
    int64_t numel;
    bool aligned;

    explicit Dense(const Launch& call)
        : arguments(call.operands),
          numel(call.numel),
          aligned((starts_aligned(call, O) && ...) &&
                  (starts_aligned(call, kFirstInput + I) && ...)) {}

    OPWRIGHT_INLINE void operator()(int64_t thread, uint64_t repeated = 0) const {
      const auto& data = arguments.data;
      const auto place = [&](size_t input, int64_t i) {
        return (repeated >> (kFirstInput + input)) & 1 ? 0 : i;
      };
      const int64_t start = thread * kWidth;
      if (aligned && start + kWidth <= numel) {
        char* const places[] = {data[O] + start * sizeof(Out)...,
                                data[kFirstInput + I] + place(I, start) * sizeof(In)...};
        const PerOutput<Wide> results = of_pack(arguments, places, repeated);
        return ((data[O] ? store_pack<Out>(places[O], at<O>(results)) : void()), ...);
      }
      OPWRIGHT_ONE_COPY
      for (int64_t i = start; i < start + kWidth && i < numel; ++i) {
        PerOutput<Compute> results;
        arguments.formula.template apply<Real, bool>(
            (data[kFirstInput + I] ? cast<Compute<In>>(reinterpret_cast<const In*>(
                                         data[kFirstInput + I])[place(I, i)])
                                   : at<I>(arguments.numbers))...,
            at<O>(results)...);
        ((data[O] ? void(reinterpret_cast<Out*>(data[O])[i] = cast<Out>(at<O>(results))) : void()),
         ...);
      }
    }
  };

  template <typename T>
  using Several = Aligned<Compute<T>, kMixedWidth>;

  // The same where an operand that the formula takes as float32 is stored as a narrower float.
  struct Mixed {
    static constexpr int kElements = kMixedWidth;

    Arguments arguments;
    int64_t numel;
    bool aligned = true;
    c10::ScalarType dtypes[kOperands];

    explicit Mixed(const Launch& call) : arguments(call.operands), numel(call.numel) {
      std::copy_n(call.dtypes, kOperands, dtypes);
      for (int operand = 0; operand < kOperands; ++operand) {
        aligned &=
            (call.repeated >> operand) & 1 || Aligned<char, 16>::fits(arguments.data[operand]);
      }
    }

    OPWRIGHT_INLINE void operator()(int64_t thread, uint64_t repeated = 0) const {
      const int64_t start = thread * kElements;
      if (start >= numel) {
        return;
      }
      const Stretch own{start, numel - start, aligned && start + kElements <= numel};
      PerInput<Several> inputs;
      ((at<I>(inputs) =
            read_mixed<In>(arguments.data[kFirstInput + I], dtypes[kFirstInput + I], own,
                           (repeated >> (kFirstInput + I)) & 1, at<I>(arguments.numbers))),
       ...);
      PerOutput<Several> results;
      OPWRIGHT_UNROLL
      for (int lane = 0; lane < kElements; ++lane) {
        arguments.formula.template apply<Real, bool>(at<I>(inputs).items[lane]...,
                                                     at<O>(results).items[lane]...);
      }
      (write_mixed<Out>(arguments.data[O], dtypes[O], own, at<O>(results)), ...);
    }
  };

  // Its spare lanes compute on zeros, for which an integer division has no result.
  static constexpr bool kMixes = Formula::kVectorisable && ((std::is_same_v<Out, float> || ...) ||
                                                            (std::is_same_v<In, float> || ...));
  static constexpr DeviceOperand kTakes[] = {{kMixedDTypes<Out, kMixes>}...,
                                             {kMixedDTypes<In, kMixes>}...};

  // As many dense calls as fit in the 4 KB of a launch's parameters. Each has whole blocks.
  template <typename Body>
  struct Together {
    struct Part {
      Body dense;
      uint64_t repeated;
      int64_t first_thread;
    };
    static constexpr int kMost = std::max<int>(4000 / sizeof(Part), 1);

    int count;
    union {
      Part parts[kMost];
    };

    Together() : count(0) {}

    OPWRIGHT_INLINE void operator()(int64_t thread) const {
      int low = 0;
      for (int high = count; high - low > 1;) {
        const int middle = (low + high) / 2;
        (parts[middle].first_thread <= thread ? low : high) = middle;
      }
      parts[low].dense(thread - parts[low].first_thread, parts[low].repeated);
    }
  };

  // What the next two kernels share. Each thread takes every `threads`-th of the `steps`. That is
  // one step, unless an output is summed: the thread then stays in its column, and keeps the sum.
  struct Walk {
    Arguments arguments;
    Strides<kOperands> strides;
    uint32_t steps, threads;
    uint64_t summed;

    OPWRIGHT_INLINE bool sums(size_t output) const { return (summed >> output) & 1; }
    OPWRIGHT_INLINE bool stores(size_t output) const {
      return arguments.data[output] && !sums(output);
    }
  };

  template <typename T>
  OPWRIGHT_INLINE static void add_to(T& sum, const T& term) {
    if constexpr (std::is_floating_point_v<T>) {
      sum += term;
    }
  }

  // A step is kWidth adjacent elements of a row, along which each operand is dense or repeated.
  struct Rows : Walk {
    uint64_t repeated;

    OPWRIGHT_INLINE void operator()(int64_t thread) const {
      const auto& data = this->arguments.data;
      PerOutput<Wide> sums{};
      OPWRIGHT_ONE_COPY
      for (uint32_t step = thread; step < this->steps; step += this->threads) {
        uint32_t offsets[kOperands] = {};
        this->strides.add_offsets(step, offsets);
        char* const places[] = {data[O] + offsets[O]...,
                                data[kFirstInput + I] + offsets[kFirstInput + I]...};
        const PerOutput<Wide> results = of_pack(this->arguments, places, repeated);
        ((this->stores(O) ? store_pack<Out>(places[O], at<O>(results)) : void()), ...);
        OPWRIGHT_UNROLL
        for (int lane = 0; lane < kWidth; ++lane) {
          (add_to(at<O>(sums).items[lane], at<O>(results).items[lane]), ...);
        }
      }
      ((this->sums(O) ? at<O>(sums).write(data[O] + thread * sizeof(Wide<Out>)) : void()), ...);
    }
  };

  // A step is one element of operands with any strides and dtypes.
  struct Strided : Walk {
    c10::ScalarType dtypes[kOperands];

    OPWRIGHT_INLINE void operator()(int64_t thread) const {
      const auto& data = this->arguments.data;
      PerOutput<Compute> sums{};
      OPWRIGHT_ONE_COPY
      for (uint32_t step = thread; step < this->steps; step += this->threads) {
        uint32_t offsets[kOperands] = {};
        this->strides.add_offsets(step, offsets);
        PerOutput<Compute> results;
        this->arguments.formula.template apply<Real, bool>(
            (data[kFirstInput + I] ? load<In>(data[kFirstInput + I] + offsets[kFirstInput + I],
                                              dtypes[kFirstInput + I])
                                   : at<I>(this->arguments.numbers))...,
            at<O>(results)...);
        ((this->stores(O) ? store<Out>(data[O] + offsets[O], dtypes[O], at<O>(results)) : void()),
         ...);
        (add_to(at<O>(sums), at<O>(results)), ...);
      }
      ((this->sums(O) ? void(reinterpret_cast<Compute<Out>*>(data[O])[thread] = at<O>(sums))
                      : void()),
       ...);
    }
  };

  static constexpr int64_t kBytes[] = {sizeof(Out)..., sizeof(In)...};

  static bool is_aligned(int operand, int64_t bytes) {
    return bytes % (kBytes[operand] * kWidth) == 0;
  }

  static bool starts_aligned(const Launch& call, int operand) {
    return (call.repeated >> operand) & 1 ||
           is_aligned(operand, reinterpret_cast<intptr_t>(call.operands.data[operand]));
  }

  // If the kernel for rows applies, a bit for each operand that is repeated along them.
  static std::optional<uint64_t> repeated_in_rows(const Launch& call) {
    uint64_t repeated = 0;
    bool applies = call.ndim > 0 && call.sizes[0] % kWidth == 0;
    for (int operand = 0; applies && operand < kOperands; ++operand) {
      const int64_t stride = call.strides[operand];
      if ((call.summed >> operand) & 1) {
        applies = stride != 0;
      } else if (call.operands.data[operand] && stride == 0 && operand >= kFirstInput) {
        applies = call.dtypes[operand] == kDTypes[operand];
        repeated |= uint64_t{1} << operand;
      } else if (call.operands.data[operand]) {
        applies = call.dtypes[operand] == kDTypes[operand] && stride == kBytes[operand] &&
                  starts_aligned(call, operand);
        for (int dim = 1; dim < call.ndim; ++dim) {
          applies &= is_aligned(operand, call.strides[dim * kOperands + operand]);
        }
      }
    }
    return applies ? std::optional(repeated) : std::nullopt;
  }

  static Walk walk(const Launch& call, int width) {
    const int64_t threads = (call.summed ? call.partials : call.numel) / width;
    return {Arguments(call.operands), Strides<kOperands>(call, width),
            static_cast<uint32_t>(call.numel / width), static_cast<uint32_t>(threads), call.summed};
  }

  template <typename Use>
  static void with_dense_body(const Launch& call, const Use& use) {
    if constexpr (kMixes) {
      if (call.dtypes) {
        return use(Mixed(call));
      }
    }
    use(Dense(call));
  }

  static void run(const Launch& call) {
    if (call.dense) {
      with_dense_body(call, [&](const auto& body) {
        launch(body, (call.numel + body.kElements - 1) / body.kElements, call.stream);
      });
    } else if (const std::optional<uint64_t> repeated = repeated_in_rows(call)) {
      const Rows body{walk(call, kWidth), *repeated};
      launch(body, body.threads, call.stream);
    } else {
      Strided body{walk(call, 1), {}};
      std::copy_n(call.dtypes, kOperands, body.dtypes);
      launch(body, body.threads, call.stream);
    }
  }

  // Either all the calls have mixed dtypes, or none has.
  static void run_together(const Launch* calls, int64_t count, void* stream) {
    with_dense_body(*calls, [&](const auto& first) {
      using Body = std::decay_t<decltype(first)>;
      constexpr int64_t kABlock = Body::kElements * kBlockSize;
      for (const Launch* const end = calls + count; calls != end;) {
        Together<Body> body;
        int64_t threads = 0;
        for (; calls != end && body.count < body.kMost; ++calls) {
          body.parts[body.count++] = {Body(*calls), calls->repeated, threads};
          threads += (calls->numel + kABlock - 1) / kABlock * kBlockSize;
        }
        launch(body, threads, stream);
      }
    });
  }
};

template <typename Formula>
constexpr Kernel kernel() {
  Kernel made{kDType<typename Formula::Element>, Launcher<Formula>::kDTypes, nullptr,
              &Launcher<Formula>::run, nullptr};
  made.device_operands = Launcher<Formula>::kTakes;
  return made;
}

// For a formula over lists.
template <typename Formula>
constexpr Kernel list_kernel() {
  Kernel found = kernel<Formula>();
  found.launch_together = &Launcher<Formula>::run_together;
  return found;
}

}  // namespace opwright::cuda
