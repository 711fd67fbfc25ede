//! The `Recorder` library, with the timer.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::time::Duration;

use etmtrace_capture::perf_data::Record;
use etmtrace_capture::recorder::{Config, Error, Recorder, RecordingFile, Source, State, Target};
use etmtrace_fixtures::tools;

use crate::record::{Bench, User, until};

fn timer(buffer_size: Option<usize>) -> Recorder {
    Recorder::new(Config { source: Some(Source::Timer), buffer_size, ..Config::default() }).unwrap()
}

/// The processes that have samples in the next drain.
fn sampled(recorder: &mut Recorder) -> BTreeSet<u32> {
    let mut processes = BTreeSet::new();
    let drained = recorder.drain(|captured| {
        if let Record::Sample(sample) = captured.record {
            assert_eq!((captured.cpu, sample.frames().next()), (captured.id.cpu, sample.ip));
            processes.extend(captured.id.pid);
        }
        Ok(())
    });
    drained.unwrap();
    processes
}

fn assert_records_only(recorder: &mut Recorder, expected: &[u32]) {
    sampled(recorder);
    std::thread::sleep(Duration::from_millis(100));
    let mut found = sampled(recorder);
    until(|| {
        found.extend(sampled(recorder));
        found.len() >= expected.len()
    });
    assert_eq!(found, expected.iter().copied().collect());
}

#[test]
#[ignore = "needs perf events, gcc and perf"]
fn targets_come_and_go_while_it_runs() {
    let bench = Bench::new();
    let programs = [(); 2].map(|()| bench.busy(User::Root, "clock", 1));
    let [first, second] = programs.each_ref().map(|program| program.0.id());
    let mut recorder = timer(None);
    recorder.stop().unwrap();
    assert_eq!(recorder.state(), State::Ready);
    recorder.add_target(Target::Process(first)).unwrap();
    assert_records_only(&mut recorder, &[]);
    (0..2).for_each(|_| recorder.start().unwrap());
    assert_eq!(recorder.state(), State::Running);
    assert_records_only(&mut recorder, &[first]);
    recorder.add_target(Target::Process(second)).unwrap();
    assert!(matches!(recorder.add_target(Target::Process(0)), Err(Error::NoTarget(_))));
    assert_records_only(&mut recorder, &[first, second]);
    recorder.remove_target(Target::Process(first)).unwrap();
    assert_records_only(&mut recorder, &[second]);
    recorder.add_target(Target::Process(first)).unwrap();
    assert_records_only(&mut recorder, &[first, second]);
    (0..2).for_each(|_| recorder.stop().unwrap());
    assert_eq!(recorder.state(), State::Stopped);
    assert_records_only(&mut recorder, &[]);
    recorder.start().unwrap();
    assert_records_only(&mut recorder, &[first, second]);

    // perf knows a sample only if the header lists its descriptor.
    let mut recorder = timer(None);
    let mut file =
        RecordingFile::new(File::create(bench.path("perf.data")).unwrap(), &recorder).unwrap();
    recorder.start().unwrap();
    recorder.add_target(Target::Process(second)).unwrap();
    until(|| file.drain(&mut recorder).is_ok_and(|()| recorder.totals().samples > 50));
    file.finish(&mut recorder).unwrap();
    let listing = tools::run(&mut bench.command(User::Root, "perf script -G -F comm")).unwrap();
    assert_eq!(listing.matches("busy").count() as u64, recorder.totals().samples);
}

#[test]
#[ignore = "needs root, perf events and gcc"]
fn adopted_descriptors_record_count_their_losses_and_are_freed() {
    let bench = Bench::new();
    let program = bench.busy(User::Root, "clock", 1);
    let target = Target::Process(program.0.id());
    let descriptors = timer(None).open_descriptors(target).unwrap();
    let unprivileged = std::thread::spawn(move || {
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
        let mut recorder = timer(Some(1));
        assert!(matches!(recorder.add_target(target), Err(Error::Forbidden(_))));
        recorder.adopt(target, descriptors).unwrap();
        recorder.start().unwrap();
        recorder
    });
    let mut recorder = unprivileged.join().unwrap();
    std::thread::sleep(Duration::from_secs(1));
    recorder.stop().unwrap();
    // The rings filled and stayed full, so no record in them tells of the loss.
    assert_eq!(sampled(&mut recorder).len(), 1);
    assert!(recorder.totals().lost_records > 0);

    // No other test has rings of this size.
    let size = 3 * rustix::param::page_size();
    let is_ours = |line: &&str| {
        let ends =
            line.split([' ', '-']).take(2).map(|end| usize::from_str_radix(end, 16).unwrap());
        line.ends_with("[perf_event]") && ends.reduce(|start, end| end - start) == Some(size)
    };
    let rings = || fs::read_to_string("/proc/self/maps").unwrap().lines().filter(is_ours).count();
    assert!(rings() > 0);
    drop(recorder);
    assert_eq!(rings(), 0);
}
