// `topk` on the CPU. It holds a row as integers, drops those that cannot be among the best, and
// sorts the rest.
#pragma once

#include <opwright/tensor/accumulators.h>

#include <numeric>

namespace opwright::tensor {

// `T` is the type of the terms.
template <typename Real, typename T>
class RankedRow {
 public:
  using Key = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  static constexpr int kWidth = sizeof(Floats<Real>) / sizeof(Key);
  using Keys = Native<Key, kWidth>;

  explicit RankedRow(int64_t size) : size_(size), keys_(size + kMostGroups) {}

  // A larger term has a larger key. Both zeros have one key, and all NaNs have the largest.
  template <typename V>
  C10_ALWAYS_INLINE void set(int64_t position, const V& terms) const {
    if constexpr (std::is_integral_v<T>) {
      terms.store(keys_.data() + position);
    } else {
      const auto x = same_bits<Native<T, kWidth>>(terms) + T(0);
      const auto bits = same_bits<Keys>(x);
      const Keys keys = x == x ? bits ^ (bits >> (8 * sizeof(Key) - 1) & kLargest) : kLargest;
      std::memcpy(keys_.data() + position, &keys, sizeof(keys));
    }
  }

  // Writes the positions of the `count` best to a line of int64.
  template <typename Line>
  __attribute__((noinline)) void finish(int64_t count, const Line& line) const {
    const auto write = [&](int64_t rank, int64_t position) {
      *reinterpret_cast<int64_t*>(line.first + rank * line.stride) = position;
    };
    for (int64_t rank = size_; rank < count; ++rank) {
      write(rank, rank);
    }
    if ((count = std::min(count, size_)) == 0) {
      return;
    }
    const Buffer<int64_t> positions(size_ + 1);
    const int64_t left = keep_from(floor_for(count), positions.data());
    if (left > kMostCounted) {
      return sort(left, positions.data(), count, write);
    }
    int64_t in_order[kMostCounted];
    std::fill_n(keys_.data() + left, kWidth, kSmallest);
    for (int64_t i = 0; i < left; ++i) {
      in_order[beaten_by(keys_.data(), left, i)] = positions.data()[i];
    }
    for (int64_t rank = 0; rank < count; ++rank) {
      write(rank, in_order[rank]);
    }
  }

 private:
  static constexpr Key kLargest = std::numeric_limits<Key>::max(), kSmallest = -kLargest - 1;
  // Up to so many keys, comparing all pairs is fastest, since it takes no branch.
  static constexpr int64_t kMostCounted = 192, kMostGroups = 2048;

  C10_ALWAYS_INLINE static Keys load(const Key* keys) {
    Keys loaded;
    std::memcpy(&loaded, keys, sizeof(loaded));
    return loaded;
  }

  // How many of the keys come before number `own`. They are padded to a whole vector.
  C10_ALWAYS_INLINE static int64_t beaten_by(const Key* keys, int64_t count, int64_t own) {
    static constexpr Key kSteps[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Keys ahead{};
    for (int64_t first = 0; first < count; first += kWidth) {
      const Keys others = load(keys + first);
      ahead -= (others > keys[own]) | ((others == keys[own]) & (load(kSteps) < Key(own - first)));
    }
    return folded(ahead, [](Keys a, Keys b) { return a + b; })[0];
  }

  // A key that at least `count` reach: deals the row to groups, and ranks the best of each.
  Key floor_for(int64_t count) const {
    const int64_t groups = (2 * count + kWidth - 1) / kWidth * kWidth;
    if (groups > kMostGroups || 2 * groups > size_) {
      return kSmallest;
    }
    std::fill_n(keys_.data() + size_, groups, kSmallest);
    Key best[kMostGroups];
    std::copy_n(keys_.data(), groups, best);
    for (const Key* row = keys_.data() + groups; row < keys_.data() + size_; row += groups) {
      for (int64_t first = 0; first < groups; first += kWidth) {
        const Keys old = load(best + first), given = load(row + first);
        const Keys better = given > old ? given : old;
        std::memcpy(best + first, &better, sizeof(better));
      }
    }
    if (groups > kMostCounted) {
      std::nth_element(best, best + count - 1, best + groups, std::greater<>());
      return best[count - 1];
    }
    Key in_order[kMostCounted];
    for (int64_t i = 0; i < groups; ++i) {
      in_order[beaten_by(best, groups, i)] = best[i];
    }
    return in_order[count - 1];
  }

  // Moves the keys that reach `floor` to the front, and returns how many they are.
  int64_t keep_from(Key floor, int64_t* positions) const {
    constexpr int64_t kRun = 64;  // most runs of a long row have none
    Key* const keys = keys_.data();
    int64_t left = 0;
    for (int64_t first = 0; first < size_; first += kRun) {
      const int64_t length = std::min(kRun, size_ - first);
      uint64_t marks = 0;
      for (int64_t i = 0; i < length; i += kWidth) {
        const auto misses = same_bits<Floats<KeyAsReal>>(load(keys + first + i) < floor);
        marks |= uint64_t{static_cast<uint32_t>((misses & Floats<KeyAsReal>(1)).zero_mask())} << i;
      }
      for (marks &= ~uint64_t{0} >> (kRun - length); marks; marks &= marks - 1) {
        const int64_t position = first + __builtin_ctzll(marks);
        keys[left] = keys[position];
        positions[left++] = position;
      }
    }
    return left;
  }

  // A radix sort, from the lowest digit. It is stable, so a tie goes to the lower position.
  template <typename Write>
  void sort(int64_t left, int64_t* positions, int64_t count, const Write& write) const {
    const int digit_bits = left < 2048 ? 8 : 11;
    const uint64_t last_digit = (1 << digit_bits) - 1;
    const Buffer<Key> spare_keys(left);
    const Buffer<int64_t> spare_positions(left);
    Key *keys = keys_.data(), *next_keys = spare_keys.data();
    int64_t* next_positions = spare_positions.data();
    for (unsigned shift = 0; shift < 8 * sizeof(Key); shift += digit_bits) {
      const auto digit = [=](Key key) {
        return static_cast<std::make_unsigned_t<Key>>(key ^ kLargest) >> shift & last_digit;
      };
      int64_t starts[1 << 11];
      std::fill_n(starts, last_digit + 1, 0);
      std::for_each(keys, keys + left, [&](Key key) { ++starts[digit(key)]; });
      if (starts[digit(keys[0])] == left) {
        continue;
      }
      std::exclusive_scan(starts, starts + last_digit + 1, starts, int64_t{0});
      for (int64_t i = 0; i < left; ++i) {
        const int64_t place = starts[digit(keys[i])]++;
        next_keys[place] = keys[i];
        next_positions[place] = positions[i];
      }
      std::swap(keys, next_keys);
      std::swap(positions, next_positions);
    }
    for (int64_t rank = 0; rank < count; ++rank) {
      write(rank, positions[rank]);
    }
  }

  using KeyAsReal = std::conditional_t<sizeof(Key) == 4, float, double>;

  int64_t size_;
  Buffer<Key> keys_;
};

// The accumulator, which a loop may copy.
template <typename Real, typename T>
struct Ranking {
  using Row = RankedRow<Real, T>;

  const Row* row;
  int64_t position = 0;

  template <typename Lanes, typename V>
  C10_ALWAYS_INLINE void add(Lanes lanes, const V& terms) {
    row->set(position, terms);
    position += count_of<Real>(lanes);
  }

  void carry() {}
};

}  // namespace opwright::tensor
