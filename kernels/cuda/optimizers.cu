// The optimisers' steps, in place, with the CPU's order of operations.
#include "numbers.cuh"

struct Momentum {
    double mu, rescale, decay;
    uint64 is_nesterov;
};

struct Adam {
    double beta1, beta2, epsilon, rate_ratio, decay;
};

struct Scalars {
    Untyped rate, first_power, second_power;
};

template <typename T>
__device__ void momentum(Momentum settings, Untyped rate, T *parameters, T *velocities, const T *gradients, int64 count) {
    using W = Wide<T>;
    W length = rate.read(), mu = settings.mu, rescale = settings.rescale, decay = settings.decay;
    GRID_LOOP(i, count) {
        W parameter = W(parameters[i]), slope = product(W(gradients[i]), rescale);
        if (settings.decay != 0) slope += product(decay, parameter);
        W speed = product(W(velocities[i]), mu) + slope;
        W step = settings.is_nesterov ? slope + product(speed, mu) : speed;
        parameters[i] = T(parameter - product(step, length));
        velocities[i] = T(speed);
    }
}

// `peaks` is null without AMSGrad.
template <typename T>
__device__ void adam(
    Adam settings, Scalars scalars, T *parameters, T *means, T *squares, T *peaks, const T *gradients, int64 count) {
    using W = Wide<T>;
    double given = product(scalars.rate.read(), settings.rate_ratio), correction = sqrt(1 - scalars.second_power.read());
    W beta1 = settings.beta1, beta2 = settings.beta2, epsilon = settings.epsilon * correction;
    W rate = given * correction / (1 - scalars.first_power.read()), kept = 1 - product(given, settings.decay);
    GRID_LOOP(i, count) {
        W slope = W(gradients[i]);
        W first = product(beta1, W(means[i])) + product(1 - beta1, slope);
        W second = product(beta2, W(squares[i])) + product(product(1 - beta2, slope), slope);
        means[i] = T(first);
        squares[i] = T(second);
        if (peaks) {
            second = W(peaks[i]) > second ? W(peaks[i]) : second;
            peaks[i] = T(second);
        }
        parameters[i] = T(product(W(parameters[i]), kept) - product(rate, first / (sqrt(second) + epsilon)));
    }
}

#define KERNELS(T) \
    extern "C" __global__ void momentum_##T( \
        Momentum settings, Untyped rate, T *parameters, T *velocities, const T *gradients, int64 count) { \
        momentum(settings, rate, parameters, velocities, gradients, count); \
    } \
    extern "C" __global__ void adam_##T( \
        Adam settings, Scalars scalars, T *parameters, T *means, T *squares, T *peaks, const T *gradients, int64 count) { \
        adam(settings, scalars, parameters, means, squares, peaks, gradients, count); \
    }
FOR_FLOATS(KERNELS)
