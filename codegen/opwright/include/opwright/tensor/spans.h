// The parts of an axis that a loop runs along: what a mask leaves of it, or one of its tiles.
#pragma once

#include <algorithm>
#include <cstdint>

namespace opwright::tensor {

struct Span {
  int64_t begin, end;

  Span(int64_t size) : begin(0), end(size) {}
  Span(int64_t begin, int64_t end) : begin(begin), end(end) {}

  int64_t size() const { return end - begin; }
  Span from(int64_t limit) const { return {std::clamp(limit, begin, end), end}; }
  Span before(int64_t limit) const { return {begin, std::clamp(limit, begin, end)}; }
};

// A pass along it prefetches what lies so many rows and elements further on.
struct Tile : Span {
  int64_t rows_ahead, lanes_ahead;
};

// No result depends on where the cuts are.
class Tiles {
 public:
  // For the axis that vectors run along, below loops that have so many `rows` in all.
  static Tiles of_lanes(int64_t size, int64_t rows, bool is_read_again) {
    if (rows > (is_read_again ? 256 : 16)) {  // it outgrows the cache anyway, so long runs are best
      const int64_t rows_ahead = std::clamp<int64_t>(512 / std::max<int64_t>(size, 1), 1, 16);
      return {size, is_read_again ? 1024 : 2048, 64, rows_ahead};
    }
    Tiles tiles(size, std::clamp<int64_t>(kCached / 2 / std::max<int64_t>(rows, 1), 128, 1024), 64);
    tiles.lanes_ahead_ = tiles.count > 1 ? tiles.width : 1024;
    return tiles;
  }

  // For an outer axis, of which each position has a row of this length.
  static Tiles of_rows(int64_t size, int64_t length) {
    return {size, std::max<int64_t>(kCached / std::max<int64_t>(length, 1), 8), 8};
  }

  // For the rows of a product's sums, which meet each line of its other side in the cache.
  static Tiles of_rows(int64_t size) { return {size, 4, 1}; }

  // The same, but narrower if some of so many threads would have no tile.
  Tiles for_all(int64_t threads) const {
    const int64_t widest = std::max<int64_t>((size_ + threads - 1) / threads, 128);
    return count >= threads || width <= widest ? *this : Tiles(size_, widest, 64, rows_ahead_ + 1);
  }

  Tile operator[](int64_t tile) const {
    return {{tile * width, std::min(size_, (tile + 1) * width)}, rows_ahead_, lanes_ahead_};
  }

  int64_t count, width;

 private:
  // The elements that a core's own cache holds with room to spare.
  static constexpr int64_t kCached = 32768;

  Tiles(int64_t size, int64_t widest, int64_t unit, int64_t rows_ahead = 0, int64_t lanes_ahead = 0)
      : size_(size), rows_ahead_(rows_ahead), lanes_ahead_(lanes_ahead) {
    const auto shares = [](int64_t whole, int64_t part) { return (whole + part - 1) / part; };
    const int64_t some = std::max<int64_t>(size, 1);
    width = shares(shares(some, shares(some, widest)), unit) * unit;
    count = shares(size, width);
  }

  int64_t size_, rows_ahead_, lanes_ahead_;
};

}  // namespace opwright::tensor
