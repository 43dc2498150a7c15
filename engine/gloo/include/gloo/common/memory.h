// Gloo's TCP headers include this file, which Debian's libgloo-dev leaves out. The bridge only needs
// the sizes of these types. An installed copy of the real file is found first.

#pragma once

#include <memory>

namespace gloo {

template <typename T> class NonOwningPtr;

template <typename T> class ShareableNonOwningPtr {
    std::shared_ptr<T> pointer;
};

template <typename T> class WeakNonOwningPtr {
    std::weak_ptr<T> pointer;

  public:
    explicit WeakNonOwningPtr(const ShareableNonOwningPtr<T> &);
};

} // namespace gloo
