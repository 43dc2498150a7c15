// Gloo's TCP transport behind a C interface, which `bridge.rs` declares. No exception leaves it.
//
// Transfers are started on Gloo's own I/O thread, because that thread spins for as long as another
// one holds a connection, and on a busy host that is a time slice.

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <gloo/common/error.h>
#include <gloo/transport/tcp/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/tcp/pair.h>
#include <gloo/transport/tcp/unbound_buffer.h>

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

// The caller looks for reasons to give up between waits of this length.
constexpr auto WAIT_SLICE = std::chrono::milliseconds(10);

thread_local std::string last_error;

template <typename Work> Status guarded(Work work) noexcept {
    try {
        return work();
    } catch (const std::exception &cause) {
        last_error = cause.what();
        return FAILED;
    }
}

// The connection to one peer.
class Pair final : public tcp::Pair {
  public:
    // Deadlines are the caller's. Gloo's own would close every connection and name no rank.
    Pair(tcp::Context &context, tcp::Device &device, int peer) : tcp::Pair(&context, &device, peer, gloo::kNoTimeout) {
        fcntl(fd_, F_SETFD, FD_CLOEXEC);
    }

    // Gloo throws here if the peer resets the connection while it is accepted or written to, or if
    // an event is left over from a socket that has just been closed. Its I/O thread catches nothing.
    void handleEvents(int events) override try {
        tcp::Pair::handleEvents(events);
    } catch (...) {
        // The holder of the lock may be waiting for this thread. An open socket has another event.
        std::unique_lock lock(m_, std::try_to_lock);
        if (lock && state_ != CLOSED) signalException(std::current_exception());
    }

    // Closes the socket, and lets the kernel deliver what has been written.
    void shut_down() {
        std::lock_guard lock(m_);
        if (state_ != CLOSED) changeState(CLOSED);
    }

    // Why the connection has ended, if it has.
    std::exception_ptr failure() {
        std::lock_guard lock(m_);
        return ex_;
    }

    // The bytes that the peer has acknowledged or sent.
    uint64_t bytes_moved() {
        std::lock_guard lock(m_);
        tcp_info info{};
        socklen_t length = sizeof info;
        getsockopt(fd_, IPPROTO_TCP, TCP_INFO, &info, &length);
        return info.tcpi_bytes_acked + info.tcpi_bytes_received;
    }

  private:
    void changeState(state next) noexcept override {
        if (next == CONNECTED) fcntl(fd_, F_SETFD, FD_CLOEXEC);
        // Gloo ends the process if it closes a socket that is not in its event loop, such as one that
        // was reset while it was accepted.
        if (next == CLOSED && state_ != CONNECTED && fd_ >= 0) try {
            device_->registerDescriptor(fd_, EPOLLIN, this);
        } catch (...) {
            ::close(std::exchange(fd_, -1));
        }
        tcp::Pair::changeState(next);
    }
};

// One send or receive. Gloo's own waits close every connection when they time out.
class Transfer final : public tcp::UnboundBuffer {
  public:
    Transfer(const std::shared_ptr<tcp::Context> &context, const Request &request)
        : tcp::UnboundBuffer(context, request.data, request.bytes), request(request) {}

    void start() noexcept try {
        if (request.sends) return send(request.peer, request.slot, 0, request.bytes);
        recv(request.peer, request.slot, 0, request.bytes);
    } catch (...) {
        signalException(std::current_exception());
    }

    // Whether it is done, after waiting up to `limit`.
    bool wait(std::chrono::milliseconds limit) {
        std::unique_lock lock(m_);
        return (request.sends ? sendCv_ : recvCv_).wait_for(lock, limit, [&] {
            if (sendCompletions_ + recvCompletions_ > 0) return true;
            throwIfException();
            return false;
        });
    }

    const Request request;
};

using Exchange = std::vector<std::unique_ptr<Transfer>>;

// Starts exchanges on the I/O thread.
class Starter final : public tcp::Handler {
  public:
    const int wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

    Starter() {
        if (wakeup < 0) throw std::system_error(errno, std::generic_category());
    }

    ~Starter() { close(wakeup); }

    void add(Exchange &exchange) {
        std::unique_lock lock(mutex);
        queue.push_back(&exchange);
        lock.unlock();
        eventfd_write(wakeup, 1);
    }

    void remove(Exchange &exchange) {
        std::lock_guard lock(mutex);
        queue.erase(std::remove(queue.begin(), queue.end(), &exchange), queue.end());
    }

    void handleEvents(int) override {
        eventfd_t count;
        eventfd_read(wakeup, &count);
        std::lock_guard lock(mutex);
        if (!std::exchange(has_run, true)) block_sigpipe();
        for (Exchange *exchange : queue) {
            for (auto &transfer : *exchange) transfer->start();
        }
        queue.clear();
    }

  private:
    // Gloo writes without MSG_NOSIGNAL, and only on this thread.
    static void block_sigpipe() {
        sigset_t signals;
        sigemptyset(&signals);
        sigaddset(&signals, SIGPIPE);
        pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    }

    std::mutex mutex;
    std::vector<Exchange *> queue;
    bool has_run = false;
};

} // namespace

struct Device {
    explicit Device(const char *address) : transport(std::static_pointer_cast<tcp::Device>(tcp::CreateDevice(address))) {
        transport->registerDescriptor(starter.wakeup, EPOLLIN, &starter);
    }

    // Returns once the I/O thread has handled the events that it has already taken from the kernel.
    void drain_events() {
        Starter idle;
        transport->registerDescriptor(idle.wakeup, EPOLLIN, &idle);
        transport->unregisterDescriptor(idle.wakeup, &idle);
    }

    Starter starter;
    // Last, so that its thread ends before the starter.
    std::shared_ptr<tcp::Device> transport;
};

struct Context {
    // Null for a member that is not connected through Gloo.
    Pair *pair(int peer) { return static_cast<Pair *>(pairs->getPair(peer).get()); }

    Device &device;
    std::shared_ptr<tcp::Context> pairs;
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
        *context = new Context{*device, std::make_shared<tcp::Context>(device->transport, rank, size), {}};
        return DONE;
    });
}

void ringops_gloo_free_context(Context *context) {
    context->device.starter.remove(context->exchange);
    // A pair that the I/O thread has closed may have one more event to come.
    guarded([&] {
        for (int peer = 0; peer < context->pairs->size; peer++) {
            if (Pair *pair = context->pair(peer)) pair->shut_down();
        }
        context->device.drain_events();
        return DONE;
    });
    delete context;
}

// `length` holds the room at `address`, and then how much of it is used.
Status ringops_gloo_listen(Context *context, int peer, char *address, size_t *length) {
    return guarded([&] {
        auto &pair = context->pairs->getPair(peer);
        pair = std::make_unique<Pair>(*context->pairs, *context->device.transport, peer);
        auto bytes = pair->address().bytes();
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
        // This also waits until the I/O thread has returned from starting the last exchange.
        context->device.starter.remove(context->exchange);
        context->exchange.clear();
        for (const Request *request = requests; request < requests + count; request++) {
            context->exchange.push_back(std::make_unique<Transfer>(context->pairs, *request));
        }
        context->device.starter.add(context->exchange);
        return DONE;
    });
}

Status ringops_gloo_wait(Context *context, size_t index) {
    return guarded([&] {
        Transfer &transfer = *context->exchange.at(index);
        if (transfer.wait(WAIT_SLICE)) return DONE;
        // Gloo does not tell a transfer that is partly done that its connection has ended.
        auto failure = context->pair(transfer.request.peer)->failure();
        if (!failure) return PENDING;
        if (transfer.wait({})) return DONE;
        std::rethrow_exception(failure);
    });
}

uint64_t ringops_gloo_bytes_moved(Context *context) {
    uint64_t bytes = 0;
    for (auto &transfer : context->exchange) bytes += context->pair(transfer->request.peer)->bytes_moved();
    return bytes;
}

void ringops_gloo_close(Context *context) {
    context->device.starter.remove(context->exchange);
    for (int peer = 0; peer < context->pairs->size; peer++) {
        if (Pair *pair = context->pair(peer)) pair->close();
    }
}

} // extern "C"
