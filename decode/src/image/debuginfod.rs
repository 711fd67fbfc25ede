//! Files by build id from debuginfod servers, kept in the cache that GDB and perf use too.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{env, fs};

use etmtrace_capture::{BuildId, FileBytes};

/// What elfutils' client waits for a server, in seconds.
const DEFAULT_TIMEOUT: u32 = 90;

/// The servers that the user's environment names.
///
/// Downloads go through `curl`, so that the system's certificates and proxy settings apply.
pub struct Debuginfod {
    servers: Vec<Server>,
    cache: PathBuf,
    timeout: u32,
    report: fn(&str),
}

struct Server {
    url: String,
    /// A server that cannot be reached is not waited for again.
    is_down: AtomicBool,
}

impl Debuginfod {
    /// `None` unless `DEBUGINFOD_URLS` names a server. `report` is told why one cannot be asked.
    pub fn from_environment(report: fn(&str)) -> Option<Self> {
        let folder = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let server =
            |url: &str| Server { url: url.trim_end_matches('/').into(), is_down: false.into() };
        let servers: Vec<Server> =
            env::var("DEBUGINFOD_URLS").ok()?.split_whitespace().map(server).collect();
        let cache = folder("DEBUGINFOD_CACHE_PATH").or_else(|| {
            let caches = folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
            Some(caches?.join("debuginfod_client"))
        })?;
        let timeout = env::var("DEBUGINFOD_TIMEOUT").ok().and_then(|text| text.parse().ok());
        let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
        (!servers.is_empty()).then_some(Self { servers, cache, timeout, report })
    }

    /// The cached copy of a build's `executable` or `debuginfo`.
    pub(super) fn get(&self, id: BuildId, artifact: &str) -> Option<PathBuf> {
        let path = self.cache.join(id.to_string()).join(artifact);
        // Other clients note a miss with an empty file.
        if fs::metadata(&path).is_ok_and(|file| file.len() > 0) {
            return Some(path);
        }
        for server in self.servers.iter().filter(|server| !server.is_down.load(Relaxed)) {
            match self.download(&format!("{}/buildid/{id}/{artifact}", server.url), id, &path) {
                Ok(true) => return Some(path),
                Ok(false) => {}
                Err(error) => {
                    server.is_down.store(true, Relaxed);
                    (self.report)(&format!("cannot use debuginfod server {}: {error}", server.url));
                }
            }
        }
        None
    }

    /// Whether the server had the file.
    fn download(&self, url: &str, id: BuildId, path: &std::path::Path) -> std::io::Result<bool> {
        const HTTP_ERROR: i32 = 22;
        const NO_SUCH_FILE: i32 = 37;
        fs::create_dir_all(&self.cache)?;
        let file = tempfile::NamedTempFile::new_in(&self.cache)?;
        let timeout = self.timeout.to_string();
        let output = Command::new("curl")
            .args(["--fail", "--silent", "--show-error", "--globoff", "--location"])
            .args(["--proto", "=http,https,file", "--proto-redir", "=http,https"])
            .args([
                "--connect-timeout",
                &timeout,
                "--speed-time",
                &timeout,
                "--speed-limit",
                "1000",
            ])
            .args(["--url", url])
            .stdin(Stdio::null())
            .stdout(file.reopen()?)
            .output()
            .map_err(|error| std::io::Error::other(format!("{error}; install curl")))?;
        match output.status.code() {
            Some(0) if BuildId::of_elf(&FileBytes::map(file.as_file())?) == Some(id) => {
                fs::create_dir_all(path.parent().unwrap_or(path))?;
                file.persist(path)?;
                Ok(true)
            }
            Some(0 | HTTP_ERROR | NO_SUCH_FILE) => Ok(false),
            _ => Err(std::io::Error::other(String::from_utf8_lossy(&output.stderr).trim())),
        }
    }
}
