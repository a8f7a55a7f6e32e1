/* The carrier, over Gloo's TCP transport.
 *
 * It uses Gloo's sends and receives rather than its collectives, whose waits no other thread can
 * end, and whose order of addition depends on the size of a message. */
#include <gloo/transport/context.h>
#include <gloo/transport/pair.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>

#include <cstdio>
#include <cstring>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "ranks/carrier.h"

using Buffer = std::unique_ptr<gloo::transport::UnboundBuffer>;

struct rq_mesh {
    std::shared_ptr<gloo::transport::Device> device;
    std::shared_ptr<gloo::transport::Context> context;
    uint64_t exchanges = 0; /* so far, which tags the next one's messages */

    std::mutex lock;                     /* over changes to what follows */
    std::vector<Buffer> sends, receives; /* by rank, of the last exchange */
    bool aborted = false;
};

namespace
{

constexpr std::chrono::seconds CONNECT_LIMIT{2}; /* Gloo waits five times as long */
/* The leader notices a rank that has died or stopped. This only ends what it cannot see, and must
 * outlast a layer of the largest batch on the slowest rank. */
constexpr std::chrono::minutes EXCHANGE_LIMIT{10};

/* Gloo's messages start with a place in its source, in brackets. */
template <typename Work>
rq_status attempt(rq_error *err, Work work) noexcept
{
    try {
        work();
        return RQ_OK;
    } catch (const std::exception &failure) {
        const char *text = failure.what(), *bracket = std::strstr(text, "] ");
        std::snprintf(err->message, sizeof err->message, "%s",
                      text[0] == '[' && bracket ? bracket + 2 : text);
        return err->status = RQ_ERR_DEVICE;
    }
}

template <typename Work>
void for_each_peer(const rq_mesh &mesh, int *peer, Work work)
{
    for (*peer = 0; *peer < mesh.context->size; ++*peer)
        if (*peer != mesh.context->rank)
            work(*peer);
}

/* After this nothing more is written to any buffer, and a wait for a connection ends. */
void disconnect(rq_mesh *mesh)
{
    int peer;
    for_each_peer(*mesh, &peer, [&](int i) { mesh->context->getPair(i)->close(); });
}

rq_status listen_on(rq_mesh **out, rq_endpoint *own, const char *address, int rank, int count,
                    rq_error *err)
{
    return attempt(err, [&] {
        auto mesh = std::make_unique<rq_mesh>();
        mesh->device = gloo::transport::tcp::CreateDevice(address);
        mesh->context = mesh->device->createContext(rank, count);
        mesh->context->setTimeout(CONNECT_LIMIT);
        mesh->sends.resize(count);
        mesh->receives.resize(count);
        int peer;
        for_each_peer(*mesh, &peer, [&](int i) {
            const std::vector<char> bytes = mesh->context->createPair(i)->address().bytes();
            if (bytes.size() > sizeof own[i].bytes)
                throw std::length_error("Gloo's addresses are too long");
            own[i].size = bytes.size();
            std::memcpy(own[i].bytes, bytes.data(), bytes.size());
        });
        *out = mesh.release();
    });
}

rq_status connect_all(rq_mesh *mesh, const rq_endpoint *theirs, int *peer, rq_error *err)
{
    return attempt(err, [&] {
        for_each_peer(*mesh, peer, [&](int i) {
            mesh->context->getPair(i)->connect({theirs[i].bytes, theirs[i].bytes + theirs[i].size});
        });
    });
}

void require(bool not_aborted)
{
    if (!not_aborted)
        throw std::runtime_error("the exchange was given up");
}

void post(rq_mesh *mesh, const rq_transfer *transfers, int *peer)
{
    const std::lock_guard<std::mutex> guard(mesh->lock);
    const uint64_t tag = mesh->exchanges++;
    require(!mesh->aborted);
    for_each_peer(*mesh, peer, [&](int i) {
        const rq_transfer &t = transfers[i];
        mesh->receives[i] = mesh->context->createUnboundBuffer(t.in, t.in_size);
        mesh->receives[i]->recv(i, tag);
        mesh->sends[i] = mesh->context->createUnboundBuffer(const_cast<void *>(t.out), t.out_size);
        mesh->sends[i]->send(i, tag);
    });
}

rq_status exchange(rq_mesh *mesh, const rq_transfer *transfers, int *peer, rq_error *err)
{
    const rq_status status = attempt(err, [&] {
        post(mesh, transfers, peer);
        for_each_peer(*mesh, peer, [&](int i) {
            require(mesh->receives[i]->waitRecv(EXCHANGE_LIMIT));
            require(mesh->sends[i]->waitSend(EXCHANGE_LIMIT));
        });
    });
    if (status != RQ_OK)
        disconnect(mesh);
    return status;
}

void abort_waits(rq_mesh *mesh)
{
    const std::lock_guard<std::mutex> guard(mesh->lock);
    mesh->aborted = true;
    disconnect(mesh);
    for (size_t i = 0; i < mesh->sends.size(); i++) {
        if (mesh->receives[i])
            mesh->receives[i]->abortWaitRecv();
        if (mesh->sends[i])
            mesh->sends[i]->abortWaitSend();
    }
}

void close_mesh(rq_mesh *mesh)
{
    delete mesh;
}

} // namespace

extern "C" RQ_API const rq_carrier rq_gloo_carrier = {RQ_VERSION, listen_on,   connect_all,
                                                      exchange,   abort_waits, close_mesh};
