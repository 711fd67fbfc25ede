//! Where binaries are looked for on this machine.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use etmtrace_capture::{BuildId, FileBytes};
use walkdir::WalkDir;

use super::{Binary, DebugFile, Debuginfod, Loader};

const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// Looks at the recorded path, in the user's folders, in perf's cache and in the system's debug
/// folder.
pub struct DiskLoader {
    symdirs: Vec<PathBuf>,
    build_id_folders: Vec<PathBuf>,
    files: OnceLock<Vec<PathBuf>>,
    by_build_id: OnceLock<HashMap<BuildId, Vec<PathBuf>>>,
    debuginfod: Option<Debuginfod>,
}

impl DiskLoader {
    /// `symdirs` are searched to any depth, by build id, whatever their files are called.
    pub fn new(symdirs: Vec<PathBuf>) -> Self {
        let perf_cache = std::env::var_os("PERF_BUILDID_DIR")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".debug")));
        let roots = perf_cache.into_iter().chain([PathBuf::from(SYSTEM_FOLDER)]);
        let build_id_folders = roots.map(|root| root.join(".build-id")).collect();
        let (files, by_build_id) = Default::default();
        Self { symdirs, build_id_folders, files, by_build_id, debuginfod: None }
    }

    /// Also asks `debuginfod` for what is nowhere on this machine.
    #[must_use]
    pub fn with_debuginfod(self, debuginfod: Option<Debuginfod>) -> Self {
        Self { debuginfod, ..self }
    }

    fn downloaded(&self, id: BuildId, artifact: &str) -> Vec<PathBuf> {
        self.debuginfod.iter().filter_map(|debuginfod| debuginfod.get(id, artifact)).collect()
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
                if let Some(id) = FileBytes::open(path).ok().and_then(|file| BuildId::of_elf(&file))
                {
                    index.entry(id).or_default().push(path.clone());
                }
            }
            index
        });
        index.get(&id).cloned().unwrap_or_default()
    }

    fn cached(&self, id: BuildId, files: fn(PathBuf) -> [PathBuf; 3]) -> Vec<PathBuf> {
        let hex = id.to_string();
        let entries = self.build_id_folders.iter().map(|root| root.join(&hex[..2]).join(&hex[2..]));
        entries.flat_map(files).collect()
    }
}

fn offer(paths: Vec<PathBuf>, accept: &mut dyn FnMut(&Path, FileBytes) -> bool) -> bool {
    paths.iter().any(|path| FileBytes::open(path).is_ok_and(|bytes| accept(path, bytes)))
}

/// Where GDB looks for a file that `owner` names, and beside `owner`, in case both were moved.
fn near(owner: &Path, name: &Path) -> Vec<PathBuf> {
    let owner = std::fs::canonicalize(owner).unwrap_or_else(|_| owner.to_owned());
    let folder = owner.parent().unwrap_or(&owner);
    let in_system = Path::new(SYSTEM_FOLDER).join(folder.strip_prefix("/").unwrap_or(folder));
    let folders = [folder.to_owned(), folder.join(".debug"), in_system];
    let by_file_name = folders.iter().filter_map(|folder| Some(folder.join(name.file_name()?)));
    [folder.join(name)].into_iter().chain(by_file_name).collect()
}

impl Loader for DiskLoader {
    fn find(&self, binary: &Binary, accept: &mut dyn FnMut(&Path, FileBytes) -> bool) {
        let mut offer = |paths| offer(paths, accept);
        let relative = binary.path.strip_prefix("/").unwrap_or(&binary.path);
        let mirrored = self.symdirs.iter().map(|symdir| symdir.join(relative));
        // The cheap places come first: a symbol folder can hold thousands of files.
        if offer([binary.path.clone()].into_iter().chain(mirrored).collect()) {
            return;
        }
        let namesakes: Vec<PathBuf> = self.named_like(&binary.path).collect();
        let _ = match binary.build_id {
            Some(id) => {
                offer(namesakes)
                    || offer(self.with_build_id(id))
                    || offer(
                        self.cached(id, |entry| [entry.join("elf"), entry.join("vdso"), entry]),
                    )
                    || offer(self.downloaded(id, "executable"))
            }
            // With nothing to check a file against, a name will do only if it is unique.
            None => namesakes.len() == 1 && offer(namesakes),
        };
    }

    fn find_debug(&self, file: &DebugFile<'_>, accept: &mut dyn FnMut(&Path, FileBytes) -> bool) {
        let mut offer = |paths| offer(paths, accept);
        let in_entry = |entry: PathBuf| {
            [entry.with_extension("debug"), entry.join("debug"), entry.join("elf")]
        };
        let _ = file.name.is_some_and(|name| {
            offer(near(file.owner, name)) || offer(self.named_like(name).collect())
        }) || file.build_id.is_some_and(|id| {
            offer(self.cached(id, in_entry))
                || offer(self.with_build_id(id))
                || offer(self.downloaded(id, "debuginfo"))
        });
    }
}
