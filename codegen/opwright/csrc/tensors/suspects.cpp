// The columns of a matrix all span nearly the same addresses. But the remainders of those addresses
// by the length of a row differ, and tensors that share a byte also share its remainder.
#include "tensors/suspects.h"

#include <algorithm>
#include <set>

namespace opwright {
namespace {

// For this many tensors, testing each pair costs less than a search for a period.
constexpr ptrdiff_t kFew = 8;
// The period that stands for the addresses themselves.
constexpr int64_t kNoPeriod = 0;

// Sets `begin` and `end` of each use for this period, and sorts by them.
void place(Use* first, Use* last, int64_t period) {
  intptr_t lowest = INTPTR_MAX;
  std::for_each(first, last, [&](const Use& use) { lowest = std::min(lowest, use.address); });
  for (Use* use = first; use != last; ++use) {
    const int64_t bytes = use->tensor->element_size();
    const c10::IntArrayRef sizes = use->tensor->sizes(), strides = use->tensor->strides();
    int64_t length = bytes;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      const int64_t step = strides[dim] * bytes;
      length += (sizes[dim] - 1) * (period == kNoPeriod ? step : step % period);
    }
    use->begin = period == kNoPeriod ? use->address : (use->address - lowest) % period;
    use->end = use->begin + length;
    if (period != kNoPeriod && use->end > period) {  // it wraps around
      use->begin = 0;
      use->end = period;
    }
  }
  std::sort(first, last, [](const Use& a, const Use& b) { return a.begin < b.begin; });
}

int64_t count_meetings(const Use* first, const Use* last) {
  int64_t count = 0;
  for (const Use* use = first; use != last; ++use) {
    const auto meets = [&](const Use& later) { return later.begin < use->end; };
    count += std::partition_point(use + 1, last, meets) - (use + 1);
  }
  return count;
}

// Whether it has found a period under which fewer of these meet, and has placed them by it.
bool place_better(Use* first, Use* last) {
  std::set<int64_t> periods{kNoPeriod};
  for (const Use* sample : {first, first + (last - first) / 2, last - 1}) {
    for (const int64_t stride : sample->tensor->strides()) {
      periods.insert(stride * sample->tensor->element_size());
    }
  }
  const int64_t before = count_meetings(first, last);
  int64_t fewest = before;
  std::vector<Use> trial(first, last);
  for (const int64_t period : periods) {
    place(trial.data(), trial.data() + trial.size(), period);
    if (const int64_t count = count_meetings(trial.data(), trial.data() + trial.size());
        count < fewest) {
      fewest = count;
      std::copy(trial.begin(), trial.end(), first);
    }
  }
  return fewest < before;
}

void visit_meetings(const Use* first, const Use* last, VisitPair visit) {
  c10::SmallVector<const Use*, kFew> read, written;
  for (const Use* use = first; use != last; ++use) {
    const auto meet = [&](c10::SmallVectorImpl<const Use*>& earlier) {
      const auto has_ended = [&](const Use* each) { return each->end <= use->begin; };
      earlier.erase(std::remove_if(earlier.begin(), earlier.end(), has_ended), earlier.end());
      std::for_each(earlier.begin(), earlier.end(), [&](const Use* each) { visit(*each, *use); });
    };
    meet(written);
    if (use->is_written) {
      meet(read);
    }
    (use->is_written ? written : read).push_back(use);
  }
}

// Takes each run of uses whose bytes leave no gap between them.
void visit_runs(Use* first, Use* last, VisitPair visit) {
  while (first != last) {
    Use* after = first + 1;
    bool is_written = first->is_written;
    for (intptr_t end = first->end; after != last && after->begin < end; ++after) {
      end = std::max(end, after->end);
      is_written |= after->is_written;
    }
    if (is_written && after - first > kFew && place_better(first, after)) {
      visit_runs(first, after, visit);
    } else if (is_written && after - first > 1) {
      visit_meetings(first, after, visit);
    }
    first = after;
  }
}

}  // namespace

void for_each_suspect(c10::SmallVectorImpl<Use>& uses, VisitPair visit) {
  place(uses.begin(), uses.end(), kNoPeriod);
  visit_runs(uses.begin(), uses.end(), visit);
}

}  // namespace opwright
