// Gloo's TCP transport behind a C interface, which `bridge.rs` declares. No exception leaves it.
//
// Two chores run on Gloo's own I/O thread. It starts the transfers, because it would spin for as
// long as another thread held a connection to do so, and on a busy host that is a time slice. And
// it cuts waits short at intervals, because Gloo cannot be asked whether a transfer is done, while
// the caller has to look for reasons to give up.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <gloo/common/error.h>
#include <gloo/transport/tcp/device.h>

namespace tcp = gloo::transport::tcp;

enum Status : int { FAILED = -1, PENDING = 0, DONE = 1 };

// `Request` in bridge.rs.
struct Request {
    void *data;
    size_t bytes;
    uint64_t slot;
    int peer;
    bool sends;
};

namespace {

constexpr timespec NUDGE_EVERY = {0, 10'000'000};
// Deadlines are the caller's. Gloo's own would close every connection and name no rank.
constexpr auto FOREVER = std::chrono::hours(24 * 365);

thread_local std::string last_error;

template <typename Work> Status guarded(Work work) noexcept {
    try {
        return work();
    } catch (const std::exception &cause) {
        last_error = cause.what();
        return FAILED;
    }
}

struct Transfer {
    Request request;
    std::unique_ptr<gloo::transport::UnboundBuffer> buffer;
    // Why it could not start. The device's mutex guards it.
    std::exception_ptr failure;

    void start() noexcept try {
        request.sends ? buffer->send(request.peer, request.slot) : buffer->recv(request.peer, request.slot);
    } catch (...) {
        failure = std::current_exception();
    }

    bool wait() { return request.sends ? buffer->waitSend(nullptr, FOREVER) : buffer->waitRecv(nullptr, FOREVER); }

    void nudge() { request.sends ? buffer->abortWaitSend() : buffer->abortWaitRecv(); }
};

using Exchange = std::vector<Transfer>;

// Work for the I/O thread, whenever a counter of the kernel's has grown.
struct Chore final : tcp::Handler {
    const int counter;
    const std::function<void()> work;

    Chore(int counter, std::function<void()> work) : counter(counter), work(std::move(work)) {
        if (counter < 0) throw std::system_error(errno, std::generic_category());
    }

    ~Chore() { close(counter); }

    void handleEvents(int) override {
        uint64_t count;
        if (read(counter, &count, sizeof count) > 0) work();
    }
};

} // namespace

class Device {
  public:
    explicit Device(const char *address) : transport(std::static_pointer_cast<tcp::Device>(tcp::CreateDevice(address))) {
        itimerspec period = {NUDGE_EVERY, NUDGE_EVERY};
        timerfd_settime(nudger.counter, 0, &period, nullptr);
        for (Chore *chore : {&starter, &nudger}) transport->registerDescriptor(chore->counter, EPOLLIN, chore);
    }

    auto create_context(int rank, int size) { return transport->createContext(rank, size); }

    void add(Exchange &exchange) {
        std::unique_lock lock(mutex);
        has_started[&exchange] = false;
        lock.unlock();
        eventfd_write(starter.counter, 1);
    }

    void remove(Exchange &exchange) {
        std::lock_guard lock(mutex);
        has_started.erase(&exchange);
    }

    void check(Transfer &transfer) {
        std::lock_guard lock(mutex);
        if (transfer.failure) std::rethrow_exception(transfer.failure);
    }

  private:
    void start() {
        std::lock_guard lock(mutex);
        for (auto &[exchange, started] : has_started) {
            if (std::exchange(started, true)) continue;
            for (Transfer &transfer : *exchange) transfer.start();
        }
    }

    void nudge() {
        std::lock_guard lock(mutex);
        for (auto &entry : has_started) {
            for (Transfer &transfer : *entry.first) transfer.nudge();
        }
    }

    std::mutex mutex;
    // The exchanges that are under way.
    std::map<Exchange *, bool> has_started;
    Chore starter{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), [this] { start(); }};
    Chore nudger{timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), [this] { nudge(); }};
    // Last, so that its thread ends before anything that the chores use.
    std::shared_ptr<tcp::Device> transport;
};

struct Context {
    Device &device;
    std::shared_ptr<gloo::transport::Context> pairs;
    // It stays until the next one, since freeing a buffer spins until the I/O thread has let go.
    Exchange exchange;
};

extern "C" {

const char *ringops_gloo_last_error() { return last_error.c_str(); }

Status ringops_gloo_open_device(const char *address, Device **device) {
    return guarded([&] {
        *device = new Device(address);
        return DONE;
    });
}

void ringops_gloo_free_device(Device *device) { delete device; }

Status ringops_gloo_open_context(Device *device, int rank, int size, Context **context) {
    return guarded([&] {
        auto pairs = device->create_context(rank, size);
        pairs->setTimeout(gloo::kNoTimeout);
        *context = new Context{*device, std::move(pairs), {}};
        return DONE;
    });
}

void ringops_gloo_free_context(Context *context) {
    context->device.remove(context->exchange);
    delete context;
}

// `length` holds the room at `address`, and then how much of it is used.
Status ringops_gloo_listen(Context *context, int peer, char *address, size_t *length) {
    return guarded([&] {
        auto bytes = context->pairs->createPair(peer)->address().bytes();
        if (bytes.size() > *length) throw std::length_error("its address is too long");
        std::copy(bytes.begin(), bytes.end(), address);
        *length = bytes.size();
        return DONE;
    });
}

Status ringops_gloo_connect(Context *context, int peer, const char *address, size_t length) {
    return guarded([&] {
        context->pairs->getPair(peer)->connect({address, address + length});
        return DONE;
    });
}

Status ringops_gloo_start(Context *context, const Request *requests, size_t count) {
    return guarded([&] {
        context->exchange.clear();
        for (const Request *request = requests; request < requests + count; request++) {
            auto buffer = context->pairs->createUnboundBuffer(request->data, request->bytes);
            context->exchange.push_back({*request, std::move(buffer), nullptr});
        }
        context->device.add(context->exchange);
        return DONE;
    });
}

Status ringops_gloo_wait(Context *context, size_t index) {
    return guarded([&] {
        Transfer &transfer = context->exchange.at(index);
        if (!transfer.wait()) {
            context->device.check(transfer);
            return PENDING;
        }
        if (index + 1 == context->exchange.size()) context->device.remove(context->exchange);
        return DONE;
    });
}

void ringops_gloo_close(Context *context) {
    context->device.remove(context->exchange);
    for (int peer = 0; peer < context->pairs->size; peer++) {
        if (auto &pair = context->pairs->getPair(peer)) pair->close();
    }
}

} // extern "C"
