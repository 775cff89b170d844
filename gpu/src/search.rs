//! Where the vendors' libraries and programs are installed.

use std::collections::HashSet;
use std::error::Error;
use std::ffi::OsString;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::{env, fs, iter};

use libloading::Library;

use crate::Vendor;

/// A vendor's shared library, of any version.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    /// Whose toolkits and wheels to look in.
    pub vendor: Vendor,
    /// The file's name up to `.so`.
    pub stem: &'static str,
    /// Major versions to ask the system's loader for, if no directory has the file.
    pub majors: &'static [u32],
    /// The environment variable that names the file outright.
    pub variable: &'static str,
}

impl Wanted {
    /// The files that may be the library, best first. Each place is searched only when reached.
    pub fn files(self) -> impl Iterator<Item = PathBuf> {
        let last_resort = iter::once_with(move || self.ask_loader()).flatten();
        self.files_in(Places::of_process(), last_resort)
    }

    /// The reason to give when there is no file.
    pub fn not_found(self) -> String {
        let Self { stem, variable, .. } = self;
        let root = toolkit_variables(self.vendor)[0];
        format!("{stem}.so was not found; install it, or set {root} or {variable}")
    }

    fn files_in(
        self,
        places: Places,
        last_resort: impl Iterator<Item = PathBuf> + 'static,
    ) -> Box<dyn Iterator<Item = PathBuf>> {
        if let Some(file) = places.path(self.variable) {
            return Box::new(iter::once(file));
        }
        let loaded = places.loaded(self.stem);
        let installed = iter::once_with(move || places.library_directories(self.vendor))
            .flatten()
            .flat_map(move |directory| libraries_in(&directory, self.stem));
        let files = loaded.into_iter().chain(installed).chain(last_resort);
        let mut seen = HashSet::new();
        Box::new(files.filter(move |file| file.canonicalize().is_ok_and(|real| seen.insert(real))))
    }

    /// Covers what only the loader knows: its cache, and the program's run path.
    pub(crate) fn ask_loader(self) -> Vec<PathBuf> {
        let mut names = self.majors.iter().map(|major| format!("{}.so.{major}", self.stem));
        match names.any(|name| SharedLibrary::open(name.as_ref()).is_ok()) {
            true => Places::of_process().loaded(self.stem),
            false => Vec::new(),
        }
    }
}

/// A library that stays loaded for good, as the vendors' threads and exit handlers need.
#[derive(Debug)]
pub struct SharedLibrary {
    library: ManuallyDrop<Library>,
    path: PathBuf,
}

impl SharedLibrary {
    /// Loads a vendor's library, by path or by name. The error is the loader's message.
    pub fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: the initialisers of the vendors' libraries have no preconditions.
        match unsafe { Library::new(path) } {
            Ok(library) => Ok(Self { library: ManuallyDrop::new(library), path: path.into() }),
            Err(error) => Err(Self::failure(path, &error)),
        }
    }

    /// Says why the library at `path` could not be used, in the loader's words.
    pub fn failure(path: &Path, error: &libloading::Error) -> String {
        format!("{} does not load ({})", path.display(), error.source().unwrap_or(error))
    }

    /// Looks up a function. The error names it and the library.
    ///
    /// # Safety
    ///
    /// `F` must be the type of a pointer to that function, or a raw pointer.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.library.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| format!("{} lacks {name}", self.path.display()))
    }
}

/// What the process knows of its surroundings.
pub(crate) struct Places {
    variables: Vec<(OsString, OsString)>,
    /// The libraries in the process.
    mapped: Vec<PathBuf>,
    /// Where `usr` and `opt` are.
    root: PathBuf,
}

impl Places {
    pub(crate) fn of_process() -> Self {
        let maps = fs::read("/proc/self/maps").unwrap_or_default();
        let maps = String::from_utf8_lossy(&maps);
        let files = maps.lines().filter_map(|line| Some(line[line.find('/')?..].into()));
        let mut mapped: Vec<PathBuf> = files.collect();
        mapped.dedup();
        Self { variables: env::vars_os().collect(), mapped, root: "/".into() }
    }

    pub(crate) fn path(&self, variable: &str) -> Option<PathBuf> {
        let (_, value) = self.variables.iter().find(|(name, _)| name == variable)?;
        (!value.is_empty()).then(|| value.into())
    }

    pub(crate) fn loaded(&self, stem: &str) -> Vec<PathBuf> {
        self.mapped.iter().filter(|file| is_library(file, stem)).cloned().collect()
    }

    pub(crate) fn program_directories(&self, vendor: Vendor) -> Vec<PathBuf> {
        let programs = |root: PathBuf| [root.join("bin"), root.join("llvm/bin")];
        let named = self.named_toolkits(vendor).into_iter().flat_map(programs);
        let usual = self.usual_toolkits(vendor).into_iter().flat_map(programs);
        named.chain(self.list("PATH")).chain(usual).collect()
    }

    fn library_directories(&self, vendor: Vendor) -> Vec<PathBuf> {
        let (neighbours, wheels): (&[_], &[_]) = match vendor {
            Vendor::Nvidia => (&["libcudart"], &["nvidia/cu*/lib", "nvidia/nccl/lib", "torch/lib"]),
            Vendor::Amd => (&["libamdhip64"], &["torch/lib", "_rocm_sdk_core/lib"]),
        };
        let in_site = |site: PathBuf| wheels.iter().flat_map(move |wheel| expand(&site, wheel));
        let in_prefix = |prefix: PathBuf| {
            let own = ["lib64", "lib", "lib/*-linux-gnu", "targets/*/lib"];
            let sites = expand(&prefix, "lib*/python3*/*-packages").into_iter().flat_map(in_site);
            own.iter().flat_map(|pattern| expand(&prefix, pattern)).chain(sites).collect::<Vec<_>>()
        };

        let neighbours = neighbours.iter().flat_map(|stem| self.loaded(stem));
        let mut directories: Vec<_> = neighbours.filter_map(parent).collect();
        directories.extend(self.list("LD_LIBRARY_PATH"));
        directories.extend(self.named_toolkits(vendor).into_iter().flat_map(in_prefix));

        let is_site = |path: &&Path| name_of(path).ends_with("-packages");
        let imported = self.mapped.iter().filter_map(|file| file.ancestors().find(is_site));
        let sites = unique(imported.map(PathBuf::from).chain(self.list("PYTHONPATH")));
        directories.extend(sites.into_iter().flat_map(in_site));

        let prefixes = (["VIRTUAL_ENV", "CONDA_PREFIX"].iter().filter_map(|name| self.path(name)))
            .chain(self.usual_toolkits(vendor))
            .chain(self.list("PATH").into_iter().filter_map(parent))
            .chain(self.path("HOME").map(|home| home.join(".local")))
            .chain(["usr/local", "usr"].map(|prefix| self.root.join(prefix)));
        directories.extend(unique(prefixes).into_iter().flat_map(in_prefix));
        unique(directories)
    }

    fn named_toolkits(&self, vendor: Vendor) -> Vec<PathBuf> {
        toolkit_variables(vendor).iter().filter_map(|name| self.path(name)).collect()
    }

    fn usual_toolkits(&self, vendor: Vendor) -> Vec<PathBuf> {
        let patterns: &[_] = match vendor {
            Vendor::Nvidia => &["usr/local/cuda", "opt/cuda", "usr/local/cuda-*"],
            Vendor::Amd => &["opt/rocm", "opt/rocm-*"],
        };
        patterns.iter().flat_map(|pattern| expand(&self.root, pattern)).collect()
    }

    /// Relative entries are left out: code must not be loaded from wherever a program was started.
    fn list(&self, variable: &str) -> Vec<PathBuf> {
        let value = self.path(variable).unwrap_or_default();
        env::split_paths(&value).filter(|path| path.is_absolute()).collect()
    }
}

pub(crate) fn toolkit_variables(vendor: Vendor) -> [&'static str; 2] {
    match vendor {
        Vendor::Nvidia => ["CUDA_HOME", "CUDA_PATH"],
        Vendor::Amd => ["ROCM_PATH", "HIP_PATH"],
    }
}

/// The versions of a library in one directory, newest first.
pub(crate) fn libraries_in(directory: &Path, stem: &str) -> Vec<PathBuf> {
    let mut files = expand(directory, &format!("{stem}*"));
    files.retain(|file| is_library(file, stem));
    files
}

/// Whether the file is `STEM.so*`, or `STEM-HASH.so*` as in a wheel that bundles it.
fn is_library(file: &Path, stem: &str) -> bool {
    let is_hash = |text: &str| text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let tag = name_of(file).strip_prefix(stem).and_then(|rest| rest.split_once(".so"));
    tag.is_some_and(|(tag, _)| tag.is_empty() || tag.strip_prefix('-').is_some_and(is_hash))
}

/// The paths that exist under `base` and match `pattern`, with at most one `*` in a component.
/// Higher version numbers come first.
pub(crate) fn expand(base: &Path, pattern: &str) -> Vec<PathBuf> {
    let step = |directory: PathBuf, component: &str| {
        let Some((start, end)) = component.split_once('*') else {
            return Vec::from_iter(Some(directory.join(component)).filter(|path| path.exists()));
        };
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
        paths.retain(|path| name_of(path).strip_prefix(start).is_some_and(|s| s.ends_with(end)));
        paths.sort_by_cached_key(|path| std::cmp::Reverse((numbers(name_of(path)), path.clone())));
        paths
    };
    pattern.split('/').fold(vec![base.to_owned()], |found, component| {
        found.into_iter().flat_map(|directory| step(directory, component)).collect()
    })
}

/// The numbers in a text, in order.
pub(crate) fn numbers(text: &str) -> Vec<u32> {
    text.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

pub(crate) fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn parent(path: PathBuf) -> Option<PathBuf> {
    path.parent().map(PathBuf::from)
}

fn unique(paths: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut seen = HashSet::new();
    paths.into_iter().filter(|path| seen.insert(path.clone())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compile::rtc::{hiprtc::HIPRTC, nvrtc::NVRTC};

    /// Searches a tree of empty files. Variables and results are relative to its root.
    fn search(
        wanted: Wanted,
        files: &[&str],
        variables: &[(&str, &str)],
        mapped: &[&str],
    ) -> Vec<String> {
        let tree = tempfile::tempdir().unwrap();
        let root = tree.path();
        for file in files.iter().chain(mapped).map(|file| root.join(file)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        let variables = variables.iter().map(|(name, path)| (name.into(), root.join(path).into()));
        let mapped = mapped.iter().map(|file| root.join(file)).collect();
        let places = Places { variables: variables.collect(), mapped, root: root.into() };
        let relative = |file: PathBuf| file.strip_prefix(root).unwrap().display().to_string();
        wanted.files_in(places, iter::empty()).map(relative).collect()
    }

    #[test]
    fn nvrtc_is_found_in_every_layout_in_order() {
        let expected = [
            "engine/libnvrtc-672ee683.so.11.2",
            "listed/libnvrtc.so.13",
            "listed/libnvrtc.so.12",
            "toolkit/lib64/libnvrtc.so.12",
            "imported/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "venv/lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "venv/lib/python3.12/site-packages/torch/lib/libnvrtc.so.12",
            "conda/targets/x86_64-linux/lib/libnvrtc.so.12",
            "usr/local/cuda-12.10/lib64/libnvrtc.so.12",
            "usr/local/cuda-12.9/lib64/libnvrtc.so.12",
            "python/lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "home/.local/lib/python3.10/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "usr/local/lib/python3.10/dist-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "usr/lib/aarch64-linux-gnu/libnvrtc.so.12",
        ];
        let decoys = [
            "listed/libnvrtc-builtins.so.13.0",
            "listed/libnvrtc.alt.so.13",
            "listed/libnvrtc_static.a",
            "toolkit/lib64/stubs/libnvrtc.so",
        ];
        let variables = [
            ("LD_LIBRARY_PATH", "listed"),
            ("CUDA_HOME", "toolkit"),
            ("CUDA_PATH", "toolkit"),
            ("VIRTUAL_ENV", "venv"),
            ("CONDA_PREFIX", "conda"),
            ("PATH", "python/bin"),
            ("HOME", "home"),
        ];
        let mapped = [expected[0], "imported/site-packages/numpy/_core.so"];
        let files = [&expected[..], &decoys].concat();
        assert_eq!(search(NVRTC, &files, &variables, &mapped), expected);
    }

    #[test]
    fn hiprtc_beside_the_loaded_runtime_comes_first() {
        let expected = [
            "runtime/libhiprtc.so.7",
            "named/lib/libhiprtc.so.6",
            "venv/lib/python3.12/site-packages/torch/lib/libhiprtc.so",
            "opt/rocm/lib/libhiprtc.so.6",
            "opt/rocm-6.4.1/lib/libhiprtc.so.6",
        ];
        let variables = [("ROCM_PATH", "named"), ("VIRTUAL_ENV", "venv")];
        assert_eq!(search(HIPRTC, &expected, &variables, &["runtime/libamdhip64.so.7"]), expected);
    }

    #[test]
    fn an_override_is_the_only_candidate_even_if_it_is_missing() {
        let variables = [("MOEITY_NVRTC", "absent.so")];
        assert_eq!(search(NVRTC, &["usr/lib/libnvrtc.so.12"], &variables, &[]), ["absent.so"]);
    }
}
