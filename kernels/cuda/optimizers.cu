// The optimisers' steps, in place, with the CPU's order of operations.
#include "numbers.cuh"

struct Momentum {
    double mu, rescale, decay;
    uint64 is_nesterov;
};

struct Adam {
    double beta1, beta2, epsilon, rate_ratio, decay;
};

struct RmsProp {
    double decay, momentum, epsilon;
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

template <typename T>
__device__ void adagrad(double epsilon, Untyped rate, T *parameters, T *totals, const T *gradients, int64 count) {
    using W = Wide<T>;
    W length = rate.read();
    GRID_LOOP(i, count) {
        W slope = W(gradients[i]), squares = W(totals[i]) + product(slope, slope);
        totals[i] = T(squares);
        parameters[i] = T(W(parameters[i]) - product(length, slope) / (sqrt(squares) + W(epsilon)));
    }
}

// `means` is null unless it is centred.
template <typename T>
__device__ void rms_prop(
    RmsProp settings, Untyped rate, T *parameters, T *steps, T *squares, T *means, const T *gradients, int64 count) {
    using W = Wide<T>;
    W given = rate.read(), decay = settings.decay, momentum = settings.momentum, epsilon = settings.epsilon;
    GRID_LOOP(i, count) {
        W slope = W(gradients[i]), spread = product(decay, W(squares[i])) + product(product(1 - decay, slope), slope);
        squares[i] = T(spread);
        if (means) {
            W centre = product(decay, W(means[i])) + product(1 - decay, slope);
            means[i] = T(centre);
            spread -= product(centre, centre);
        }
        W length = product(momentum, W(steps[i])) + product(given, slope) / sqrt(spread + epsilon);
        steps[i] = T(length);
        parameters[i] = T(W(parameters[i]) - length);
    }
}

#define KERNELS(T) \
    extern "C" __global__ void adagrad_##T( \
        double epsilon, Untyped rate, T *parameters, T *totals, const T *gradients, int64 count) { \
        adagrad(epsilon, rate, parameters, totals, gradients, count); \
    } \
    extern "C" __global__ void rms_prop_##T( \
        RmsProp settings, Untyped rate, T *parameters, T *steps, T *squares, T *means, const T *gradients, int64 count) { \
        rms_prop(settings, rate, parameters, steps, squares, means, gradients, count); \
    } \
    extern "C" __global__ void momentum_##T( \
        Momentum settings, Untyped rate, T *parameters, T *velocities, const T *gradients, int64 count) { \
        momentum(settings, rate, parameters, velocities, gradients, count); \
    } \
    extern "C" __global__ void adam_##T( \
        Adam settings, Scalars scalars, T *parameters, T *means, T *squares, T *peaks, const T *gradients, int64 count) { \
        adam(settings, scalars, parameters, means, squares, peaks, gradients, count); \
    }
FOR_FLOATS(KERNELS)
