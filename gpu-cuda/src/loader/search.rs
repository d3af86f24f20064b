//! The folders, off the loader's path, where people have NVIDIA's libraries.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The folders, best first. Python is asked only if the search gets that far.
pub(crate) fn folders() -> impl Iterator<Item = PathBuf> {
    let variable = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let toolkits = [
        variable("CUDA_HOME"),
        variable("CUDA_PATH"),
        variable("CONDA_PREFIX"),
        Some("/usr/local/cuda".into()),
    ];
    let environments = [variable("VIRTUAL_ENV"), variable("CONDA_PREFIX")];
    let python_path: Vec<_> = env::var_os("PYTHONPATH")
        .map(|paths| env::split_paths(&paths).collect())
        .unwrap_or_default();

    let sites = environments
        .into_iter()
        .flatten()
        .flat_map(|prefix| site_packages(&prefix));
    let sites = sites
        .chain(python_path)
        .chain(std::iter::once_with(ask_python).flatten());
    let toolkits = toolkits
        .into_iter()
        .flatten()
        .flat_map(|root| in_toolkit(&root));
    // Windows' loader looks there by itself, but only for a whole name.
    let path = env::var_os("PATH")
        .filter(|_| cfg!(windows))
        .unwrap_or_default();
    let path = Vec::from_iter(env::split_paths(&path).filter(|folder| folder.is_absolute()));
    path.into_iter().chain(toolkits).chain(
        sites
            .filter(|site| site.is_absolute())
            .flat_map(|site| in_site(&site)),
    )
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut children: Vec<_> = folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    children.sort();
    children
}

/// The files in `folder` that `name` stands for. With a `*` in it, the last in order come first.
pub(super) fn files(folder: &Path, name: &str) -> Vec<PathBuf> {
    let Some((start, end)) = name.split_once('*') else {
        return vec![folder.join(name)];
    };
    let fits = |file: &PathBuf| {
        let name = file.file_name().and_then(|name| name.to_str());
        name.is_some_and(|name| name.starts_with(start) && name.ends_with(end))
    };
    children(folder).into_iter().rev().filter(fits).collect()
}

fn in_toolkit(root: &Path) -> Vec<PathBuf> {
    let plain = [
        "lib64",
        "lib",
        "extras/CUPTI/lib64",
        "bin",
        "bin/x64",
        "bin/x86_64",
        "Library/bin",
    ]
    .map(|folder| root.join(folder));
    let targets = children(&root.join("targets"))
        .into_iter()
        .map(|target| target.join("lib"));
    plain
        .into_iter()
        .chain(targets)
        .filter(|folder| folder.is_dir())
        .collect()
}

fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    let versions = children(&prefix.join("lib"))
        .into_iter()
        .chain([prefix.join("Lib")]);
    versions
        .map(|version| version.join("site-packages"))
        .filter(|site| site.is_dir())
        .collect()
}

fn in_site(site: &Path) -> Vec<PathBuf> {
    children(&site.join("nvidia"))
        .iter()
        .flat_map(|package| in_toolkit(package))
        .collect()
}

/// The import path of the Python on `PATH`. Only Python knows it behind pyenv's shims and the like.
fn ask_python() -> Vec<PathBuf> {
    let ask = |python| {
        Command::new(python)
            .args(["-c", "import sys; print('\\n'.join(sys.path))"])
            .stdin(Stdio::null())
            .output()
            .ok()
    };
    let output = ["python3", "python"]
        .into_iter()
        .filter_map(ask)
        .find(|output| output.status.success());
    output
        .map(|output| {
            String::from_utf8_lossy(&output.stdout)
                .lines()
                .map(PathBuf::from)
                .collect()
        })
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pip_and_conda_layouts_are_searched() {
        let root = tempfile::tempdir().unwrap();
        let site = "lib/python3.12/site-packages";
        let folders = [
            format!("{site}/nvidia/cu13/lib"),
            format!("{site}/nvidia/nccl/lib"),
            "targets/x86_64-linux/lib".into(),
        ];
        let folders = folders.map(|folder| root.path().join(folder));
        folders
            .iter()
            .for_each(|folder| std::fs::create_dir_all(folder).unwrap());

        assert_eq!(site_packages(root.path()), [root.path().join(site)]);
        assert_eq!(in_site(&root.path().join(site)), folders[..2]);
        assert_eq!(
            in_toolkit(root.path()),
            [root.path().join("lib"), folders[2].clone()]
        );
    }

    #[test]
    fn pips_libraries_for_windows_are_found_newest_first_by_the_start_of_their_names() {
        let site = tempfile::tempdir().unwrap();
        let folder = site.path().join("nvidia/cu13/bin/x86_64");
        std::fs::create_dir_all(&folder).unwrap();
        let all = [
            "cupti64_2025.3.1.dll",
            "cupti64_2024.1.0.dll",
            "cupti64_2025.3.1.pdb",
            "nvperf_host.dll",
        ];
        let all = all.map(|name| folder.join(name));
        all.iter()
            .for_each(|file| std::fs::write(file, "").unwrap());

        let folders = in_site(site.path());
        let found = folders
            .iter()
            .flat_map(|folder| files(folder, "cupti64_*.dll"));
        assert_eq!(Vec::from_iter(found), all[..2]);
    }
}
