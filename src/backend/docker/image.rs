//! Builds images on first use, and finds them again by a tag made from all that is in them.

use std::collections::HashMap;
use std::hash::Hash;
use std::io;
use std::path::{Path, PathBuf};

use bollard::Docker;
use bollard::models::ImageInspect;
use bollard::query_parameters::{BuildImageOptions, CreateImageOptions, InspectImageOptions};
use futures_util::{StreamExt, TryStreamExt};

use super::{container, engine};
use crate::packages::{self, PackageSet};
use crate::setup::archive::{append, append_tree};
use crate::setup::sources::{self, HOST_SOURCES, KERNEL_SOURCES, Sources, sources};
use crate::setup::{self, cache, progress};
use crate::{DockerConfig, PackageTarget, PerProcess, SandboxError};

pub(super) const PACKAGES: &str = "/opt/pinfold/packages";

const DOCKERFILE: &str = include_str!("../../../docker/Dockerfile");
const PACKAGES_DOCKERFILE: &str = include_str!("../../../docker/packages.Dockerfile");
const GATEWAY: &str = include_str!("../../../docker/requirements.txt");
const IN_IMAGE: [Sources; 4] = [
    KERNEL_SOURCES,
    HOST_SOURCES,
    sources!("kernels": "pinfold_ipython/__init__.py", "pinfold_ipython/cell.py", "pinfold_ipython/stream.py"),
    sources!("docker": "pinfold_relay/__init__.py", "pinfold_relay/__main__.py", "pinfold_relay/files.py", "pinfold_relay/gateway.py", "pinfold_relay/services.py"),
];

/// A digest of what Pinfold put in an image, and the interpreter that is there.
const RUNTIME_LABEL: &str = "pinfold.runtime";
const PYTHON_LABEL: &str = "pinfold.python";

/// Sandboxes that start together wait for one build.
static BUILDING: PerProcess<tokio::sync::Mutex<()>> = PerProcess::new(Default::default);

pub(super) struct Image {
    pub(super) tag: String,
    pub(super) target: PackageTarget,
}

/// The image with the gateway and the kernel.
pub(super) async fn runtime(docker: &Docker, config: &DockerConfig) -> Result<Image, SandboxError> {
    let content = cache::digest_of(&(DOCKERFILE, GATEWAY, IN_IMAGE));
    let tag = if let Some(image) = &config.image {
        image.clone()
    } else {
        let base = base(docker, config).await?;
        let tag = tag("runtime", &(&base, &content));
        build_once(docker, &tag, async || runtime_recipe(docker, base, &content).await).await?;
        tag
    };
    let mut labels =
        pulled(docker, &tag).await?.config.and_then(|config| config.labels).unwrap_or_default();
    let python =
        labels.remove(PYTHON_LABEL).filter(|_| labels.get(RUNTIME_LABEL) == Some(&content));
    let target = python.as_deref().and_then(PackageTarget::probed).ok_or_else(|| {
        let problem = format!("the image `{tag}` was not built by this version of Pinfold");
        SandboxError::unavailable(
            problem,
            "give it as `docker.base_image`, and Pinfold will build on it",
        )
    })?;
    Ok(Image { tag, target })
}

/// The tag of the runtime image with these packages added, at [`PACKAGES`].
pub(super) async fn with_packages(
    docker: &Docker,
    runtime: &Image,
    packages: &PackageSet,
) -> Result<String, SandboxError> {
    let tag = tag("packages", &(&runtime.tag, PACKAGES_DOCKERFILE, &packages.pins));
    let folders = vec![("packages", packages.folder.clone())];
    let recipe = Recipe {
        dockerfile: PACKAGES_DOCKERFILE.into(),
        base: Some(runtime.tag.clone()),
        folders,
        ..Recipe::default()
    };
    build_once(docker, &tag, async || Ok(recipe)).await?;
    Ok(tag)
}

/// The id of the image to build on.
async fn base(docker: &Docker, config: &DockerConfig) -> Result<String, SandboxError> {
    let mut name = config.base_image.clone();
    if let Some(path) = &config.dockerfile {
        let dockerfile = fs_err::read_to_string(path)?;
        name = tag("base", &dockerfile);
        build_once(docker, &name, async || Ok(Recipe { dockerfile, ..Recipe::default() })).await?;
    }
    Ok(pulled(docker, &name).await?.id.unwrap_or(name))
}

async fn runtime_recipe(
    docker: &Docker,
    base: String,
    content: &str,
) -> Result<Recipe, SandboxError> {
    let python =
        container::output_of(docker, &base, &["python3", "-I", "-c", packages::PROBE]).await?;
    let target = PackageTarget::probed(python.trim()).ok_or_else(|| {
        let problem = format!("the base image's Python cannot be used: {}", python.trim());
        SandboxError::unavailable(
            problem,
            "choose a `docker.base_image` with Python 3.11 or newer as `python3`",
        )
    })?;
    let requirements: Vec<_> = GATEWAY.lines().map(String::from).collect();
    let gateway = packages::install(target, &requirements, None).await?;

    let kernel = tempfile::tempdir()?;
    IN_IMAGE.iter().try_for_each(|files| sources::write(files, kernel.path()))?;
    let folders = gateway
        .iter()
        .map(|set| ("gateway", set.folder.clone()))
        .chain([("kernel", kernel.path().into())]);
    Ok(Recipe {
        dockerfile: DOCKERFILE.into(),
        base: Some(base),
        folders: folders.collect(),
        labels: [
            (RUNTIME_LABEL.into(), content.into()),
            (PYTHON_LABEL.into(), python.trim().into()),
        ]
        .into(),
        _scratch: Some(kernel),
    })
}

fn tag(kind: &str, inputs: &impl Hash) -> String {
    format!("pinfold-{kind}:{}", cache::digest_of(inputs))
}

async fn inspect(docker: &Docker, name: &str) -> Result<Option<ImageInspect>, SandboxError> {
    match docker.inspect_image(name, None::<InspectImageOptions>).await {
        Err(error) if engine::is_missing(&error) => Ok(None),
        found => found.map(Some).map_err(engine::failed(&format!("look up `{name}`"))),
    }
}

async fn pulled(docker: &Docker, name: &str) -> Result<ImageInspect, SandboxError> {
    if let Some(image) = inspect(docker, name).await? {
        return Ok(image);
    }
    progress(format_args!("pulling {name}"));
    // With no tag, the engine would pull them all.
    let untagged = !name.rsplit('/').next().unwrap_or(name).contains(':');
    let options = CreateImageOptions {
        from_image: Some(name.into()),
        tag: untagged.then(|| "latest".into()),
        ..Default::default()
    };
    let task = format!("pull `{name}`");
    docker
        .create_image(Some(options), None, None)
        .try_for_each(|_| std::future::ready(Ok(())))
        .await
        .map_err(engine::failed(&task))?;
    docker.inspect_image(name, None::<InspectImageOptions>).await.map_err(engine::failed(&task))
}

#[derive(Default)]
struct Recipe {
    dockerfile: String,
    /// Set for Pinfold's own Dockerfiles, which are built without a network.
    base: Option<String>,
    /// The build's context: each folder's name in it, and its path.
    folders: Vec<(&'static str, PathBuf)>,
    labels: HashMap<String, String>,
    _scratch: Option<tempfile::TempDir>,
}

async fn build_once(
    docker: &Docker,
    tag: &str,
    recipe: impl AsyncFnOnce() -> Result<Recipe, SandboxError>,
) -> Result<(), SandboxError> {
    const QUOTED_CHARS: usize = 1500;
    if inspect(docker, tag).await?.is_some() {
        return Ok(());
    }
    let _building = BUILDING.get().lock().await;
    if inspect(docker, tag).await?.is_some() {
        return Ok(());
    }
    let recipe = Box::pin(recipe()).await?;
    progress(format_args!("building the image {tag}"));
    let options = BuildImageOptions {
        t: Some(tag.into()),
        buildargs: recipe.base.clone().map(|base| [("BASE".into(), base)].into()),
        networkmode: recipe.base.as_ref().map(|_| "none".into()),
        labels: Some(recipe.labels.clone()),
        rm: true,
        forcerm: true,
        ..Default::default()
    };
    let context = setup::blocking(move || Ok(context(&recipe)?)).await?;

    // The engine sends no reply until it has read the whole context.
    let docker = docker.clone().with_timeout(std::time::Duration::from_hours(1));
    let mut build = docker.build_image(options, None, Some(bollard::body_full(context.into())));
    let mut printed = String::new();
    while let Some(event) = build.next().await {
        let task = || format!("build the image, which printed:\n{}\nand failed", printed.trim());
        let line =
            event.map_err(|error| engine::failed(&task())(error))?.stream.unwrap_or_default();
        if line.starts_with("Step ") {
            progress(format_args!("  {:.80}", line.trim_end()));
            printed.clear();
        }
        printed += &line;
        printed.drain(..printed.floor_char_boundary(printed.len().saturating_sub(QUOTED_CHARS)));
    }
    Ok(())
}

fn context(recipe: &Recipe) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    append(&mut archive, Path::new("Dockerfile"), recipe.dockerfile.as_bytes())?;
    for (name, folder) in &recipe.folders {
        append_tree(&mut archive, Path::new(name), folder)?;
    }
    archive.into_inner()
}
