//! Where binaries are looked for on this machine.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use etmtrace_capture::{BuildId, FileBytes};
use walkdir::WalkDir;

use super::{Binary, Loader, build_id_of};

/// Looks at the recorded path, in the user's folders, in perf's cache and in the system's debug
/// folder.
pub struct DiskLoader {
    symdirs: Vec<PathBuf>,
    build_id_folders: Vec<PathBuf>,
    files: OnceLock<Vec<PathBuf>>,
    by_build_id: OnceLock<HashMap<BuildId, Vec<PathBuf>>>,
}

impl DiskLoader {
    /// `symdirs` are searched to any depth, by build id, whatever their files are called.
    pub fn new(symdirs: Vec<PathBuf>) -> Self {
        let perf_cache = std::env::var_os("PERF_BUILDID_DIR")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".debug")));
        let roots = perf_cache.into_iter().chain([PathBuf::from("/usr/lib/debug")]);
        let build_id_folders = roots.map(|root| root.join(".build-id")).collect();
        Self { symdirs, build_id_folders, files: OnceLock::new(), by_build_id: OnceLock::new() }
    }

    fn files(&self) -> &[PathBuf] {
        self.files.get_or_init(|| {
            let walk = |root: &PathBuf| WalkDir::new(root).follow_links(true).sort_by_file_name();
            let entries = self.symdirs.iter().flat_map(walk).flatten();
            entries.filter(|entry| entry.file_type().is_file()).map(|e| e.into_path()).collect()
        })
    }

    fn named_like<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = PathBuf> + 'a {
        self.files().iter().filter(move |file| file.file_name() == path.file_name()).cloned()
    }

    fn with_build_id(&self, id: BuildId) -> Vec<PathBuf> {
        let index = self.by_build_id.get_or_init(|| {
            let mut index: HashMap<BuildId, Vec<PathBuf>> = HashMap::new();
            for path in self.files() {
                if let Some(id) = FileBytes::open(path).ok().and_then(|file| build_id_of(&file)) {
                    index.entry(id).or_default().push(path.clone());
                }
            }
            index
        });
        index.get(&id).cloned().unwrap_or_default()
    }

    fn cached(&self, id: BuildId) -> Vec<PathBuf> {
        let hex = id.to_string();
        let entries = self.build_id_folders.iter().map(|root| root.join(&hex[..2]).join(&hex[2..]));
        entries.flat_map(|entry| [entry.join("elf"), entry.join("vdso"), entry]).collect()
    }
}

impl Loader for DiskLoader {
    fn find(&self, binary: &Binary, accept: &mut dyn FnMut(&Path, FileBytes) -> bool) {
        let mut offer = |paths: Vec<PathBuf>| {
            paths.iter().any(|path| FileBytes::open(path).is_ok_and(|bytes| accept(path, bytes)))
        };
        let relative = binary.path.strip_prefix("/").unwrap_or(&binary.path);
        let mirrored = self.symdirs.iter().map(|symdir| symdir.join(relative));
        // The cheap places come first: a symbol folder can hold thousands of files.
        if offer([binary.path.clone()].into_iter().chain(mirrored).collect()) {
            return;
        }
        let namesakes: Vec<PathBuf> = self.named_like(&binary.path).collect();
        let _ = match binary.build_id {
            Some(id) => offer(namesakes) || offer(self.with_build_id(id)) || offer(self.cached(id)),
            // With nothing to check a file against, a name will do only if it is unique.
            None => namesakes.len() == 1 && offer(namesakes),
        };
    }
}
