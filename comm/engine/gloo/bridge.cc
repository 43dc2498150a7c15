// Gloo's TCP transport behind a C interface, which `bridge.rs` declares. No exception leaves it.

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include <gloo/common/error.h>
#include <gloo/transport/tcp/device.h>

namespace {

enum Status : int { FAILED = -1, PENDING = 0, DONE = 1 };

constexpr auto NUDGE_EVERY = std::chrono::milliseconds(10);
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
    std::unique_ptr<gloo::transport::UnboundBuffer> buffer;
    bool sends;
};

// Gloo cannot be asked whether a transfer is done; it can only be waited for. So a thread cuts
// every wait short at intervals, which lets the caller look for a reason to give up.
class Nudger {
  public:
    ~Nudger() {
        std::unique_lock lock(mutex);
        stopped = true;
        lock.unlock();
        stop.notify_one();
        thread.join();
    }

    Status wait(Transfer &transfer) {
        std::unique_lock lock(mutex);
        waited_for.push_back(&transfer);
        lock.unlock();
        Status status = guarded([&] {
            auto &buffer = *transfer.buffer;
            bool done = transfer.sends ? buffer.waitSend(nullptr, FOREVER) : buffer.waitRecv(nullptr, FOREVER);
            return done ? DONE : PENDING;
        });
        lock.lock();
        waited_for.erase(std::find(waited_for.begin(), waited_for.end(), &transfer));
        return status;
    }

  private:
    void run() {
        std::unique_lock lock(mutex);
        while (!stop.wait_for(lock, NUDGE_EVERY, [&] { return stopped; })) {
            for (Transfer *transfer : waited_for) {
                transfer->sends ? transfer->buffer->abortWaitSend() : transfer->buffer->abortWaitRecv();
            }
        }
    }

    std::mutex mutex;
    std::condition_variable stop;
    bool stopped = false;
    std::vector<Transfer *> waited_for;
    std::thread thread{&Nudger::run, this};
};

} // namespace

struct Device {
    std::shared_ptr<gloo::transport::Device> tcp;
    Nudger nudger;
};

struct Context {
    Device &device;
    std::shared_ptr<gloo::transport::Context> pairs;
    std::deque<Transfer> posted;
};

extern "C" {

const char *ringops_gloo_last_error() { return last_error.c_str(); }

Status ringops_gloo_open_device(const char *address, Device **device) {
    return guarded([&] {
        *device = new Device{gloo::transport::tcp::CreateDevice(address), {}};
        return DONE;
    });
}

void ringops_gloo_free_device(Device *device) { delete device; }

Status ringops_gloo_open_context(Device *device, int rank, int size, Context **context) {
    return guarded([&] {
        auto pairs = device->tcp->createContext(rank, size);
        pairs->setTimeout(gloo::kNoTimeout);
        *context = new Context{*device, std::move(pairs), {}};
        return DONE;
    });
}

void ringops_gloo_free_context(Context *context) { delete context; }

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

Status ringops_gloo_post(Context *context, bool sends, int peer, uint64_t slot, void *data, size_t bytes) {
    return guarded([&] {
        context->posted.push_back({context->pairs->createUnboundBuffer(data, bytes), sends});
        auto &buffer = *context->posted.back().buffer;
        sends ? buffer.send(peer, slot) : buffer.recv(peer, slot);
        return DONE;
    });
}

Status ringops_gloo_wait(Context *context) {
    Status status = context->device.nudger.wait(context->posted.front());
    if (status == DONE) context->posted.pop_front();
    return status;
}

void ringops_gloo_close(Context *context) {
    for (int peer = 0; peer < context->pairs->size; peer++) {
        if (auto &pair = context->pairs->getPair(peer)) pair->close();
    }
    context->posted.clear();
}

} // extern "C"
