//! Records a part of its own run to `perf.data`, with the trace unit if there is one.
//!
//! `cargo run -p etmtrace-capture --example record_self && cargo run -- decode perf.data`

#[cfg(target_os = "linux")]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    use std::os::unix::fs::OpenOptionsExt;
    use std::time::Duration;

    use etmtrace_capture::recorder::{Config, Recorder, RecordingFile, Target};

    let mut recorder = Recorder::new(Config::default())?;
    recorder.add_target(Target::Process(std::process::id()))?;
    let out =
        std::fs::File::options().write(true).create_new(true).mode(0o600).open("perf.data")?;
    let mut file = RecordingFile::new(out, &recorder)?;

    recorder.start()?;
    let is_prime = |n: &u32| (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor));
    let worker = std::thread::spawn(move || (2..2_000_000).filter(is_prime).count());
    while !worker.is_finished() {
        recorder.wait(Duration::from_millis(20), None)?;
        file.drain(&mut recorder)?;
    }
    file.finish(&mut recorder)?;
    println!("{:?}: {:?}", recorder.source(), recorder.totals());
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn main() {
    eprintln!("recording needs Linux");
}
