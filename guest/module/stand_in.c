// SPDX-License-Identifier: MIT OR GPL-2.0
// Plays the intel_pt and cs_etm PMUs, so that the kernel's real AUX code can be tested without a
// trace unit. Each ring receives the bytes written to /proc/stand_in, from their start.
#include <linux/hrtimer.h>
#include <linux/module.h>
#include <linux/perf_event.h>
#include <linux/proc_fs.h>
#include <linux/vmalloc.h>
#include <asm/irq_regs.h>

#define TICK_NS 1000000
#define MAX_REPLAY (8 << 20)

static ulong rate = 1001, emitted, pauses;
static bool once, shared_sink, no_sink;
static char filters[256];
module_param(rate, ulong, 0644);       // bytes for each tick that finds traced code running
module_param(once, bool, 0644);        // end with the last byte instead of starting again
module_param(shared_sink, bool, 0644); // like an ETR: deliver only when the last CPU stops
module_param(no_sink, bool, 0644);
module_param(emitted, ulong, 0644);    // bytes put in rings
module_param(pauses, ulong, 0644);
module_param_string(filters, filters, sizeof filters, 0644); // as the kernel relocated them

static u8 *replay;
static size_t replay_size;
static DEFINE_RAW_SPINLOCK(lock);
static ulong sink_bytes, sink_users;

struct ring {
	void **pages;
	size_t size;
	bool snapshot;
	u64 written;
};

struct unit {
	struct hrtimer timer;
	struct perf_output_handle handle;
	struct perf_event *event;
	struct ring *ring; // set while an AUX transaction is open
	size_t filled;
	bool paused, uses_sink;
};

static DEFINE_PER_CPU(struct unit, units);
static struct pmu pt_pmu, etm_pmu;

static size_t room(struct unit *unit)
{
	return unit->ring->snapshot ? SIZE_MAX : unit->handle.size - unit->filled;
}

static void emit(struct unit *unit, size_t count)
{
	struct ring *ring = unit->ring;

	count = min(count, room(unit));
	if (once)
		count = min_t(u64, count, replay_size - ring->written);
	raw_spin_lock(&lock);
	emitted += count;
	raw_spin_unlock(&lock);
	while (count) {
		size_t to = (unit->handle.head + unit->filled) % ring->size;
		size_t from = ring->written % replay_size;
		size_t part = min3(count, replay_size - from, (size_t)(PAGE_SIZE - to % PAGE_SIZE));

		memcpy(ring->pages[to / PAGE_SIZE] + to % PAGE_SIZE, replay + from, part);
		ring->written += part;
		unit->filled += part;
		count -= part;
	}
}

static void begin(struct unit *unit)
{
	unit->filled = 0;
	unit->ring = perf_aux_output_begin(&unit->handle, unit->event);
}

static void end(struct unit *unit)
{
	struct perf_output_handle *handle = &unit->handle;
	bool is_pt = unit->event->pmu == &pt_pmu;
	size_t size = unit->filled;

	if (!is_pt && !unit->uses_sink)
		perf_aux_output_flag(handle, PERF_AUX_FLAG_CORESIGHT_FORMAT_RAW);
	if (!room(unit))
		perf_aux_output_flag(handle, PERF_AUX_FLAG_TRUNCATED);
	if (unit->ring->snapshot) {
		handle->head += size;
		// PT reports a place in the ring, and claims all of it.
		if (is_pt) {
			handle->head %= unit->ring->size;
			size = unit->ring->size;
		}
	}
	unit->ring = NULL;
	perf_aux_output_end(handle, size);
}

static enum hrtimer_restart tick(struct hrtimer *timer)
{
	struct unit *unit = container_of(timer, struct unit, timer);
	struct pt_regs *regs = get_irq_regs();

	hrtimer_forward_now(timer, TICK_NS);
	if (!unit->ring || unit->paused || !regs || !replay_size)
		return HRTIMER_RESTART;
	if (user_mode(regs) ? unit->event->attr.exclude_user : unit->event->attr.exclude_kernel)
		return HRTIMER_RESTART;
	if (unit->uses_sink) {
		raw_spin_lock(&lock);
		sink_bytes += rate;
		raw_spin_unlock(&lock);
		return HRTIMER_RESTART;
	}
	emit(unit, rate);
	if (!room(unit)) {
		end(unit);
	} else if (!unit->ring->snapshot && unit->handle.head + unit->filled >= unit->handle.wakeup) {
		end(unit);
		begin(unit);
	}
	return HRTIMER_RESTART;
}

static void start(struct perf_event *event, int flags)
{
	struct unit *unit = this_cpu_ptr(&units);

#ifdef PERF_EF_RESUME
	unit->paused = event->hw.aux_paused;
	if (flags & PERF_EF_RESUME)
		return;
#endif
	perf_event_addr_filters_sync(event);
	event->hw.state = 0;
	begin(unit);
	unit->uses_sink = unit->ring && shared_sink && event->pmu == &etm_pmu;
	raw_spin_lock(&lock);
	sink_users += unit->uses_sink;
	raw_spin_unlock(&lock);
	hrtimer_start(&unit->timer, get_random_u32() % TICK_NS, HRTIMER_MODE_REL_PINNED_HARD);
}

static void stop(struct perf_event *event, int flags)
{
	struct unit *unit = this_cpu_ptr(&units);
	ulong held = 0;

#ifdef PERF_EF_PAUSE
	if (flags & PERF_EF_PAUSE) {
		unit->paused = true;
		pauses++;
		return;
	}
#endif
	hrtimer_try_to_cancel(&unit->timer);
	event->hw.state = PERF_HES_STOPPED;
	if (!unit->ring)
		return;
	raw_spin_lock(&lock);
	if (unit->uses_sink && !--sink_users)
		swap(held, sink_bytes);
	raw_spin_unlock(&lock);
	emit(unit, held);
	end(unit);
}

static int add(struct perf_event *event, int flags)
{
	struct unit *unit = this_cpu_ptr(&units);

	if (unit->event)
		return -EBUSY;
	unit->event = event;
	event->hw.state = PERF_HES_STOPPED;
	if (flags & PERF_EF_START)
		start(event, 0);
	return 0;
}

static void del(struct perf_event *event, int flags)
{
	stop(event, 0);
	this_cpu_ptr(&units)->event = NULL;
}

static int event_init(struct perf_event *event)
{
	return event->attr.type == event->pmu->type ? 0 : -ENOENT;
}

static void read_nothing(struct perf_event *event) {}

static void *setup_aux(struct perf_event *event, void **pages, int count, bool snapshot)
{
	struct ring *ring = no_sink ? NULL : kzalloc(sizeof *ring, GFP_KERNEL);

	if (ring)
		*ring = (struct ring){ pages, (size_t)count * PAGE_SIZE, snapshot };
	return ring;
}

static void free_aux(void *ring)
{
	kfree(ring);
}

static int accept_filters(struct list_head *list)
{
	return 0;
}

static void note_filters(struct perf_event *event)
{
	struct perf_addr_filter_range *range = event->addr_filter_ranges;

	if (range->size)
		snprintf(filters, sizeof filters, "%lx %lx", range->start, range->size);
}

// The sysfs files. Their values are constants, so each attribute carries its own text.
#define TEXT(file, text) (&((struct perf_pmu_events_attr[]){{ \
	.attr = { .attr = { .name = file, .mode = 0444 }, .show = perf_event_sysfs_show }, \
	.event_str = text }})[0].attr.attr)
#define FOLDER(folder, ...) (&(const struct attribute_group){ \
	.name = folder, .attrs = (struct attribute *[]){ __VA_ARGS__, NULL } })

static const struct attribute_group *pt_files[] = {
	FOLDER(NULL, TEXT("max_nonturbo_ratio", "20"), TEXT("tsc_art_ratio", "84:2")),
	FOLDER("format", TEXT("pt", "config:0"), TEXT("cyc", "config:1"), TEXT("mtc", "config:9"),
	       TEXT("tsc", "config:10"), TEXT("noretcomp", "config:11"), TEXT("branch", "config:13"),
	       TEXT("mtc_period", "config:14-17"), TEXT("psb_period", "config:24-27")),
	FOLDER("caps", TEXT("mtc", "1"), TEXT("mtc_periods", "249"), TEXT("psb_cyc", "1"),
	       TEXT("psb_periods", "3f"), TEXT("topa_multiple_entries", "1")),
	NULL,
};

static const struct attribute_group *etm_files[] = {
	FOLDER("format", TEXT("preset", "config:0-3"), TEXT("branch_broadcast", "config:8"),
	       TEXT("cycacc", "config:12"), TEXT("contextid", "config:14"),
	       TEXT("contextid1", "config:14"), TEXT("contextid2", "config:15"),
	       TEXT("timestamp", "config:28"), TEXT("retstack", "config:29"),
	       TEXT("sinkid", "config2:0-31"), TEXT("configid", "config2:32-63")),
	FOLDER("sinks", TEXT("tmc_etr0", "0x5e1f00d1"), TEXT("trbe0", "0x7b3e0001")),
	FOLDER("events", TEXT("autofdo", "configid=0xa0fd0001")),
	NULL,
};

static const struct attribute_group *unit_files[] = {
	FOLDER("trcidr", TEXT("trcidr0", "0x28000ea1"), TEXT("trcidr1", "0x4100f420"),
	       TEXT("trcidr2", "0x1088"), TEXT("trcidr8", "0x0")),
	FOLDER("mgmt", TEXT("trcauthstatus", "0xcc"), TEXT("trcdevarch", "0x47704a13")),
	NULL,
};

static ssize_t load(struct file *file, const char __user *bytes, size_t count, loff_t *at)
{
	if (*at + count > MAX_REPLAY || copy_from_user(replay + *at, bytes, count))
		return -EINVAL;
	replay_size = *at += count;
	return count;
}

static const struct proc_ops replay_file = { .proc_write = load };

static int add_pmu(struct pmu *pmu, const char *name, const struct attribute_group **files)
{
	*pmu = (struct pmu){
		.module = THIS_MODULE, .attr_groups = files, .task_ctx_nr = perf_sw_context,
		.capabilities = PERF_PMU_CAP_EXCLUSIVE | PERF_PMU_CAP_ITRACE,
		.event_init = event_init, .add = add, .del = del, .start = start, .stop = stop,
		.read = read_nothing, .setup_aux = setup_aux, .free_aux = free_aux,
		.nr_addr_filters = 2, .addr_filters_validate = accept_filters,
		.addr_filters_sync = note_filters,
	};
#ifdef PERF_PMU_CAP_AUX_PAUSE
	pmu->capabilities |= PERF_PMU_CAP_AUX_PAUSE;
#endif
	return perf_pmu_register(pmu, name, -1);
}

// There is no exit function: the module lives as long as the guest.
static int __init stand_in_init(void)
{
	int cpu, error;

	replay = vmalloc(MAX_REPLAY);
	if (!replay || !proc_create("stand_in", 0200, NULL, &replay_file))
		return -ENOMEM;
	error = add_pmu(&pt_pmu, "intel_pt", pt_files) ?: add_pmu(&etm_pmu, "cs_etm", etm_files);
	for_each_online_cpu(cpu) {
		struct hrtimer *timer = &per_cpu(units, cpu).timer;
		struct device *folder = kzalloc(sizeof *folder, GFP_KERNEL);

		if (error || !folder)
			return error ?: -ENOMEM;
		hrtimer_init(timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED_HARD);
		timer->function = tick;
		folder->parent = etm_pmu.dev;
		folder->groups = unit_files;
		error = dev_set_name(folder, "cpu%d", cpu) ?: device_register(folder);
	}
	return error;
}

module_init(stand_in_init);
MODULE_DESCRIPTION("Stand-in trace units for etmtrace's tests");
// The AUX calls are exported only to modules that may be used under the GPL.
MODULE_LICENSE("Dual MIT/GPL");
