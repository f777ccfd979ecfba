// How the work of a stage is shared among teams. It follows from the sizes alone, so bits are the
// same on every GPU. The constants suit an H100.
#pragma once

#include <opwright/tensor/abi.h>

#include <opwright/tensor/cuda/teams.cuh>

#include <algorithm>

namespace opwright::tensor {

// The size of an axis, in a form that a thread divides by quickly.
struct Divisor {
  int64_t size = 1;
  cuda::Divider small;

  Divisor() = default;
  explicit Divisor(int64_t given)
      : size(given), small(std::clamp<int64_t>(given, 1, int64_t{1} << 31)) {}

  OPWRIGHT_DEVICE int64_t quotient(int64_t number) const {
    return C10_UNLIKELY(number >> 31) ? number / size : small.divide(number);
  }
};

// Numbers the positions along some axes. Each call takes off one more axis, the fastest first.
struct Task {
  int64_t number;

  OPWRIGHT_DEVICE int64_t next(const Divisor& axis) {
    const int64_t whole = number;
    number = axis.quotient(whole);
    return whole - number * axis.size;
  }

  OPWRIGHT_DEVICE int64_t last() const { return number; }
};

// The positions that a loop takes.
struct Span {
  int64_t begin, end;

  OPWRIGHT_INLINE Span(int64_t size) : begin(0), end(size) {}
  OPWRIGHT_INLINE Span(int64_t begin, int64_t end) : begin(begin), end(end) {}

  OPWRIGHT_DEVICE Span from(int64_t limit) const { return {limit > begin ? limit : begin, end}; }
  OPWRIGHT_DEVICE Span before(int64_t limit) const { return {begin, limit < end ? limit : end}; }
};

struct Tile : Span {
  int64_t number;
};

// How a row is cut into tiles, of which each has a team. compiler/loops/grids.py chooses that.
enum class Cut { kNone, kTiles, kPacks, kPhases, kRanking, kLists, kMerge };

struct Work {
  // The rows are all pairs of one of each. The stage's partial results run along the second kind.
  int64_t kept_rows = 1, summed_rows = 1;
  int64_t width = 1;
  Cut cut = Cut::kNone;
  // Those of the outer loops of a row, if teams may share them.
  int64_t turns = 1;
  // Whether those teams must wait for each other, and so be in one block.
  bool shares_meet = false;
  // Whether a row has outer loops, so that even a short pass is a small part of it.
  bool has_loops = false;
  // The partial results that each piece of the summed rows gives.
  int64_t partials = 0;
  // Whether those belong to kept rows, whose bits must not depend on the number of such rows.
  bool are_of_rows = false;
  // Whether they are the gradient of what the rows of a scan share, which is exempt from that.
  bool is_scan_gradient = false;
  // The elements that a team holds for its row.
  int64_t scratch = 0;
  // For `Cut::kMerge`: how many partial results each element has.
  int64_t merged = 0;
  // If it is not left to the grid.
  int team_size = 0;
};

// A place in the block's memory for each of its teams, or none.
struct Reserved {
  int first = -1, bytes = 0;

  OPWRIGHT_INLINE explicit operator bool() const { return first >= 0; }

  template <typename T>
  OPWRIGHT_DEVICE T* of_team() const {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(team::reserved_memory) + first +
                                threadIdx.y * bytes);
  }
};

class Grid {
 public:
  // A longer row is not in the cache any more when its next pass begins.
  static constexpr int64_t kLongestWholeRow = 16384;
  // The width of a tile of `Cut::kLists`.
  static constexpr int kListedTile = 4096;

  // The tasks are all combinations of a share, a tile, a kept row and a piece, the fastest first.
  Divisor shares, tiles;
  int64_t kept_rows, summed_rows, pieces;
  int64_t tile_width, first_task = 0, tasks, teams;
  // The places for scratch in each sample. The tiles of a row have one between them.
  int64_t slots;
  int team_size, teams_a_block;
  int reserved_bytes = 0;
  // A long row has a launch for each phase, and any other has the phase -1.
  bool is_split = false;
  int phase = -1;

  Grid(const Device& device, const Work& work, int lanes)
      : kept_rows(work.kept_rows), summed_rows(work.summed_rows), shares_meet_(work.shares_meet) {
    cut_row(work, std::max<int64_t>(parts(work.width, lanes), 1), lanes);
    shares = Divisor(shares_for(work));
    pieces = std::max<int64_t>(work.partials ? pieces_for(work) : summed_rows, 1);
    const int64_t affordable = kMostScratch / (work.scratch * device.samples + 1) + 1;
    slots = std::min(kept_rows * pieces, work.scratch ? affordable : kMostTeams);
    count_teams();
  }

  // With no pass, one team for each row is enough.
  Grid in_phase(int number, bool has_pass) const {
    Grid own = *this;
    own.phase = number;
    own.tiles = has_pass ? tiles : Divisor(1);
    own.count_teams();
    own.teams_a_block = teams_a_block;
    return own;
  }

  // For only as many rows as it has slots, whose scratch then lasts from one launch to the next.
  Grid from_row(int64_t row) const {
    Grid own = *this;
    own.first_task = row * tiles.size;
    own.tasks = std::min(tasks, own.first_task + teams);
    return own;
  }

  // Gives each team so many bytes of the block's memory, unless that is full.
  Reserved reserve(int64_t bytes) {
    const int64_t own = parts(bytes, sizeof(uint4)) * sizeof(uint4);
    if (own > (cuda::kMostSharedBytes - reserved_bytes) / teams_a_block) {
      return {};
    }
    const int first = std::exchange(reserved_bytes, reserved_bytes + own * teams_a_block);
    return {first, static_cast<int>(own)};
  }

  // The same for the scratch of a row, which must then have only one team and one launch.
  Reserved reserve_for_row(int64_t bytes) {
    return tiles.size == 1 && shares.size == 1 && !is_split ? reserve(bytes) : Reserved{};
  }

  OPWRIGHT_DEVICE bool runs(int number) const { return phase < 0 || phase == number; }
  OPWRIGHT_DEVICE int row_threads() const { return team::size() * static_cast<int>(shares.size); }
  OPWRIGHT_DEVICE int64_t slot() const { return tiles.quotient(team::number()); }

  OPWRIGHT_DEVICE Tile next_tile(Task& task) const {
    const int64_t number = task.next(tiles);
    return {{number * tile_width, (number + 1) * tile_width}, number};
  }

 private:
  static constexpr int64_t kProcessors = 132, kMostTeams = 1 << 30, kMostScratch = 1 << 24;
  // With fewer, finding a row and merging its sums take most of a thread's instructions.
  static constexpr int64_t kPacksAThread = 4;

  bool shares_meet_;

  static int64_t parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

  static int power_of_two(int64_t wanted, int64_t most) {
    int found = 1;
    while (found < wanted && found < most) {
      found *= 2;
    }
    return found;
  }

  void cut_row(const Work& work, int64_t packs, int lanes) {
    const auto threads = [&](int64_t wanted, int most) {
      return work.team_size ? work.team_size
                            : power_of_two(wanted, work.turns >= 8 ? team::kWarp : most);
    };
    int64_t packs_a_tile = packs;
    if (work.cut == Cut::kMerge) {
      team_size = threads(work.merged / 8, cuda::kBlockSize);
      packs_a_tile = 1;
    } else if (work.cut == Cut::kPacks) {
      packs_a_tile = team_size = threads(packs, cuda::kBlockSize / 2);
    } else if (work.cut == Cut::kTiles) {
      // A small call takes as long as one thread does.
      const bool is_small = kept_rows * summed_rows * work.turns * packs < kProcessors * 2048;
      const int64_t own = is_small && !work.partials ? 1 : kPacksAThread;
      team_size = threads(parts(packs, own), 2 * team::kWarp);
      // One team merges a result of all the tiles, so those are at most 4,096.
      const int64_t least = own * team_size;
      packs_a_tile = least * (work.partials ? parts(packs, 4096 * least) : 1);
    } else if (work.cut == Cut::kPhases && work.width > kLongestWholeRow) {
      // Each team merges the results of all the tiles of its row, so those are at most 512.
      is_split = true;
      team_size = threads(std::max<int64_t>(packs / 4096, team::kWarp), cuda::kBlockSize);
      packs_a_tile = 8 * team_size * parts(packs, 4096 * team_size);
    } else if (work.cut == Cut::kLists) {
      is_split = true;
      team_size = cuda::kBlockSize;
      packs_a_tile = kListedTile / lanes;
    } else if (work.cut == Cut::kRanking) {
      is_split = true;
      team_size = threads(packs, cuda::kBlockSize);
      packs_a_tile = team_size * parts(packs, 512 * team_size);
    } else {
      // Few blocks can run if they sum columns, so those need more threads each.
      const bool sums_columns = 8 * work.partials >= work.width;
      // With more threads for a row that has loops or scratch, fewer rows share the cache.
      const bool is_long = (work.has_loops && work.turns == 1) || work.scratch > 0;
      const int64_t own = is_long ? 1 : kPacksAThread >> sums_columns;
      team_size = threads(parts(packs, own), cuda::kBlockSize);
    }
    tile_width = packs_a_tile * lanes;
    tiles = Divisor(parts(packs, packs_a_tile));
  }

  // Shares that meet change the bits of a row, so only its own sizes count for those.
  int shares_for(const Work& work) const {
    const int64_t threads = std::max<int64_t>(kept_rows * tiles.size * team_size, 1);
    const int64_t enough = work.shares_meet ? work.turns : parts(kProcessors * 4096, threads);
    const int most = team_size > team::kWarp ? 1 : cuda::kBlockSize / team_size;
    return power_of_two(std::min(work.turns / 2 + 1, enough), most);
  }

  // More pieces hide more latency, but each writes its partial results, which are read again.
  int64_t pieces_for(const Work& work) const {
    if (work.is_scan_gradient && work.width > 0 && work.partials >= 8 * work.width) {
      return pieces_in_waves(work);
    }
    const int64_t threads = std::max<int64_t>(work.are_of_rows ? 1 : kept_rows, 1) * tiles.size;
    const int64_t a_block_each = parts(kProcessors * cuda::kBlockSize, threads * team_size);
    if (8 * work.partials < work.width) {
      return std::min(summed_rows, 8 * a_block_each);
    }
    const int64_t least = work.are_of_rows ? parts(a_block_each, 2) : a_block_each;
    const int64_t terms = work.are_of_rows ? 64 : 32;
    const int64_t most = work.are_of_rows ? parts(summed_rows, 2) : summed_rows;
    return std::min(most, std::clamp(summed_rows / terms, least, 4 * a_block_each));
  }

  // The partial results are as large as many rows. So there are only as many pieces as fill the
  // GPU, or fill it a few times if each then still has far more terms than results.
  int64_t pieces_in_waves(const Work& work) const {
    const int64_t a_wave = kProcessors * cuda::kBlockSize / team_size;
    const int64_t kept = std::max<int64_t>(kept_rows * tiles.size, 1);
    const int64_t terms = 8 * work.partials / work.width;
    const int64_t waves = std::clamp<int64_t>(kept * summed_rows / (terms * a_wave), 1, 4);
    return std::min(summed_rows, waves * a_wave / kept);
  }

  void count_teams() {
    const int64_t a_row = shares.size * tiles.size,
                  threads = (shares_meet_ ? shares.size : 1) * team_size;
    tasks = kept_rows * pieces * a_row;
    teams = std::min(slots, std::max<int64_t>(kMostTeams / a_row, 1)) * a_row;
    // The threads of a row that wait at the block's barrier have the block to themselves.
    int64_t block = threads > team::kWarp ? threads : 4 * team::kWarp;
    while (block > std::max<int64_t>(threads, team::kWarp) &&
           teams * team_size < 2 * kProcessors * block) {
      block /= 2;
    }
    teams_a_block = static_cast<int>(block / team_size);
  }
};

template <typename Body>
OPWRIGHT_DEVICE void for_each_task(const Grid& grid, const Body& body) {
  if (team::number() < grid.teams) {
    OPWRIGHT_ONE_COPY
    for (int64_t number = grid.first_task + team::number(); number < grid.tasks;
         number += grid.teams) {
      body(Task{number});
    }
  }
}

template <typename Body>
OPWRIGHT_DEVICE void for_each_row(const Grid& grid, int64_t piece, const Body& body) {
  OPWRIGHT_ONE_COPY
  for (int64_t number = piece; number < grid.summed_rows; number += grid.pieces) {
    body(Task{number});
  }
}

}  // namespace opwright::tensor
