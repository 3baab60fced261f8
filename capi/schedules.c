/* Learning-rate schedules: pure functions of the step. */
#include <math.h>

#include "capi/error.h"
#include "kernels/float_mode.h"

/* The arguments of any schedule. */
typedef struct schedule {
    int64_t step, warmup_steps, decay_steps, total_steps, every;
    double peak, final, initial, factor, warmup_fraction, initial_divisor, final_divisor;
} schedule;

static rt_status check_count(const char *name, int64_t count, int64_t least) {
    if (count < least)
        return RT_REFUSE("%s is %" PRId64 "; it must be at least %" PRId64, name, count, least);
    return RT_OK;
}

static rt_status check_number(const char *name, double number, double least) {
    if (!(number >= least && isfinite(number)))
        return RT_REFUSE("%s is %.15g; it must be finite and at least %g", name, number, least);
    return RT_OK;
}

static rt_status check_fraction(const char *name, double number) {
    if (!(number >= 0 && number <= 1))
        return RT_REFUSE("%s is %.15g; it must be in [0, 1]", name, number);
    return RT_OK;
}

static rt_status check_warmup(const schedule *s) {
    RT_TRY(check_number("peak", s->peak, 0));
    return check_count("warmup_steps", s->warmup_steps, 0);
}

static rt_status check_warmup_and_end(const schedule *s) {
    RT_TRY(check_warmup(s));
    RT_TRY(check_number("final", s->final, 0));
    RT_TRY(check_count("total_steps", s->total_steps, 0));
    if (s->warmup_steps > s->total_steps)
        return RT_REFUSE("warmup_steps is %" PRId64 "; it must be at most total_steps, %" PRId64,
                         s->warmup_steps, s->total_steps);
    return RT_OK;
}

static rt_status check_decay(const schedule *s) {
    RT_TRY(check_number("initial", s->initial, 0));
    RT_TRY(check_count("every", s->every, 1));
    return check_fraction("factor", s->factor);
}

/* How much of a phase is over, in [0, 1]. An empty phase is over as soon as it begins. */
static double progress(double elapsed, double length) {
    if (elapsed >= length)
        return 1;
    return elapsed > 0 ? elapsed / length : 0;
}

static double line(double from, double to, double progress) {
    return progress == 1 ? to : from + (to - from) * progress;
}

static double half_cosine(double from, double to, double progress) {
    return line(from, to, (1 - cos(M_PI * progress)) / 2);
}

static double warmup(const schedule *s) {
    return line(0, s->peak, progress((double)s->step, (double)s->warmup_steps));
}

/* The progress of a last phase of `length` steps. */
static double final_progress(const schedule *s, int64_t length) {
    return progress((double)(s->step - (s->total_steps - length)), (double)length);
}

static rt_status linear_warmup(const schedule *s, double *rate) {
    RT_TRY(check_warmup(s));
    *rate = warmup(s);
    return RT_OK;
}

static rt_status warmup_cosine(const schedule *s, double *rate) {
    RT_TRY(check_warmup_and_end(s));
    const double decayed = final_progress(s, s->total_steps - s->warmup_steps);
    *rate = s->step < s->warmup_steps ? warmup(s) : half_cosine(s->peak, s->final, decayed);
    return RT_OK;
}

static rt_status warmup_stable_decay(const schedule *s, double *rate) {
    RT_TRY(check_warmup_and_end(s));
    RT_TRY(check_count("decay_steps", s->decay_steps, 0));
    const int64_t room = s->total_steps - s->warmup_steps;
    if (s->decay_steps > room)
        return RT_REFUSE("decay_steps is %" PRId64
                         "; it must be at most total_steps - warmup_steps, %" PRId64,
                         s->decay_steps, room);
    const double decayed = final_progress(s, s->decay_steps);
    *rate = s->step < s->warmup_steps ? warmup(s) : line(s->peak, s->final, decayed);
    return RT_OK;
}

static rt_status one_cycle(const schedule *s, double *rate) {
    RT_TRY(check_number("peak", s->peak, 0));
    RT_TRY(check_count("total_steps", s->total_steps, 0));
    RT_TRY(check_fraction("warmup_fraction", s->warmup_fraction));
    RT_TRY(check_number("initial_divisor", s->initial_divisor, 1));
    RT_TRY(check_number("final_divisor", s->final_divisor, 1));
    const double initial = s->peak / s->initial_divisor, final = initial / s->final_divisor;
    /* As in torch, each phase ends on its last step, and the peak may fall between two steps. */
    const double step = (double)s->step, total = (double)s->total_steps;
    const double top = s->warmup_fraction * total - 1, last = total - 1;
    *rate = step <= top ? half_cosine(initial, s->peak, progress(step, top))
                        : half_cosine(s->peak, final, progress(step - top, last - top));
    return RT_OK;
}

static rt_status step_decay(const schedule *s, double *rate) {
    RT_TRY(check_decay(s));
    const int64_t drops = s->step / s->every;
    *rate = s->initial * pow(s->factor, (double)drops);
    return RT_OK;
}

static rt_status exponential_decay(const schedule *s, double *rate) {
    RT_TRY(check_decay(s));
    *rate = s->initial * pow(s->factor, (double)s->step / (double)s->every);
    return RT_OK;
}

/* Not inlined, so that no arithmetic moves outside the change of mode. */
__attribute__((noinline)) static rt_status evaluate(rt_status (*curve)(const schedule *, double *),
                                                    const schedule *s, double *rate) {
    RT_REQUIRE(rate);
    RT_TRY(check_count("step", s->step, 0));
    const rt_float_mode callers = rt_float_mode_enter();
    const rt_status status = curve(s, rate);
    rt_float_mode_leave(callers);
    return status;
}

rt_status rt_schedule_linear_warmup(int64_t step, double peak, int64_t warmup_steps, double *rate) {
    const schedule s = {.step = step, .peak = peak, .warmup_steps = warmup_steps};
    return evaluate(linear_warmup, &s, rate);
}

rt_status rt_schedule_warmup_cosine(int64_t step, double peak, int64_t warmup_steps,
                                    int64_t total_steps, double final, double *rate) {
    const schedule s = {.step = step,
                        .peak = peak,
                        .warmup_steps = warmup_steps,
                        .total_steps = total_steps,
                        .final = final};
    return evaluate(warmup_cosine, &s, rate);
}

rt_status rt_schedule_warmup_stable_decay(int64_t step, double peak, int64_t warmup_steps,
                                          int64_t decay_steps, int64_t total_steps, double final,
                                          double *rate) {
    const schedule s = {.step = step,
                        .peak = peak,
                        .warmup_steps = warmup_steps,
                        .decay_steps = decay_steps,
                        .total_steps = total_steps,
                        .final = final};
    return evaluate(warmup_stable_decay, &s, rate);
}

rt_status rt_schedule_one_cycle(int64_t step, double peak, int64_t total_steps,
                                double warmup_fraction, double initial_divisor,
                                double final_divisor, double *rate) {
    const schedule s = {.step = step,
                        .peak = peak,
                        .total_steps = total_steps,
                        .warmup_fraction = warmup_fraction,
                        .initial_divisor = initial_divisor,
                        .final_divisor = final_divisor};
    return evaluate(one_cycle, &s, rate);
}

rt_status rt_schedule_step_decay(int64_t step, double initial, int64_t every, double factor,
                                 double *rate) {
    const schedule s = {.step = step, .initial = initial, .every = every, .factor = factor};
    return evaluate(step_decay, &s, rate);
}

rt_status rt_schedule_exponential_decay(int64_t step, double initial, int64_t every, double factor,
                                        double *rate) {
    const schedule s = {.step = step, .initial = initial, .every = every, .factor = factor};
    return evaluate(exponential_decay, &s, rate);
}
