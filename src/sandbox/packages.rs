//! Adds packages to a live sandbox.

use std::sync::Arc;

use bytes::Bytes;

use super::{Sandbox, request};
use crate::packages::PackageSet;
use crate::{PackageTarget, Result, SandboxError, packages};

impl Sandbox {
    /// Installs wheels, given as requirements (`pandas>=2`) or as import names (`PIL`).
    ///
    /// Packages that are installed already keep their versions. Progress goes to stderr.
    pub async fn install_packages(
        &mut self,
        requirements: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<()> {
        let requirements: Vec<String> = requirements.into_iter().map(Into::into).collect();
        if let Some(add) = self.fetch_packages(&requirements).await? {
            self.call(add).await?;
        }
        Ok(())
    }

    /// Which of these top-level modules the code could not import. None of them is imported.
    pub async fn missing_modules(
        &mut self,
        modules: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Vec<String>> {
        let modules: Vec<String> = modules.into_iter().map(Into::into).collect();
        let body = self.call(request("missing_modules", [modules.into()])).await?;
        Ok(self.names(&body))
    }

    /// Whether the code can have packages with native code at all.
    pub fn takes_native_packages(&self) -> bool {
        self.executor.as_ref().and_then(|executor| executor.package_target())
            != Some(PackageTarget::Wasm)
    }

    /// Installs on the host. Returns the request that tells the kernel, if there is anything new.
    pub(super) async fn fetch_packages(
        &mut self,
        requirements: &[String],
    ) -> Result<Option<Bytes>, SandboxError> {
        self.check_usable()?;
        if requirements.is_empty() {
            return Ok(None);
        }
        let Some(target) = self.executor()?.package_target() else {
            self.make_ready().await?;
            self.executor()?.install_packages(requirements).await?;
            self.requirements.extend(requirements.iter().cloned());
            return Ok(None);
        };
        let earlier = self.packages.last().map(|(set, _)| &**set);
        let Some(set) = packages::install(target, requirements, earlier).await? else {
            return Ok(None);
        };
        self.requirements.extend(requirements.iter().cloned());
        self.add_package_set(set).await.map(Some)
    }

    pub(super) async fn add_package_set(
        &mut self,
        set: Arc<PackageSet>,
    ) -> Result<Bytes, SandboxError> {
        let path = self.executor()?.share_packages(&set.folder).await?;
        let add = request("add_packages", [path.into()]);
        self.packages.push((set, add.clone()));
        Ok(add)
    }
}
