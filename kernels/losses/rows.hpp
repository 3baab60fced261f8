// What formulas that read a row twice have in common. In the first reading `take` folds each
// element into a Summary, in any order, and `merge` joins summaries. `finish` turns the row's
// summary into a Row, which holds the row's value and all that `output` needs to give each element
// its gradient in the second reading. Both structs hold nothing but numbers of type T.
#pragma once

#include "kernels/losses/math.hpp"

namespace {

// What is known of a row before it is read.
template <class T> struct Facts {
    T upstream;
    T kept;  // 0 for a row that is ignored, else 1
    T label; // the weight of the row's class, or whether its pair is similar
    T logit; // of the row's class
};

enum class Labels { none, similarity, classes, diagonal };

template <int Inputs, int Outputs, Labels Kind = Labels::none, bool Weighted = false>
struct ByRows {
    static constexpr int inputs = Inputs, outputs = Outputs;
    static constexpr bool by_rows = true, weighted = Weighted;
    static constexpr Labels labels = Kind;
    // If so, the gradient at the row's class is taken from Row::at_class, and not from `output`.
    static constexpr bool has_class = Kind == Labels::classes || Kind == Labels::diagonal;
    // If so, Row has an `entropy`, and `finish` also takes the upstream gradient of that.
    static constexpr bool has_entropy = false;
};

} // namespace
