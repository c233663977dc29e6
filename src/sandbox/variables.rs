//! Moves variables in and out between steps.

use bytes::Bytes;

use super::requests::{batch, batches};
use super::{Sandbox, request};
use crate::value::Encoder;
use crate::{Dialect, Result, SandboxError, Value};

impl Sandbox {
    /// Sets global variables. A variable hides a tool of the same name.
    pub async fn send_variables(
        &mut self,
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<Value>)>,
    ) -> Result<()> {
        self.set_variables(&self.encode_variables(variables)?).await
    }

    /// Sends variables again, as a smolagents agent does before each run.
    ///
    /// In that [`Dialect`], one whose value is unchanged is bound again to the copy that the
    /// sandbox already has. So an assignment to it is undone, and a change inside it is not.
    pub async fn resend_variables(
        &mut self,
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<Value>)>,
    ) -> Result<()> {
        let mut changed = Vec::new();
        for (name, set) in self.encode_variables(variables)? {
            let unchanged = self.config.dialect == Dialect::Smolagents
                && self.variables.get(&name) == Some(&set);
            // A kernel that was loaded from a save has no copy to go back to.
            if !unchanged
                || self.call(request("rebind_variable", [name.as_str().into()])).await.is_err()
            {
                changed.push((name, set));
            }
        }
        self.set_variables(&changed).await
    }

    /// Fetches a global variable, whole. A missing one is a `NameError`.
    pub async fn get_variable(&mut self, name: &str) -> Result<Value> {
        let body = self
            .call(request("get_variable", [name.into(), self.config.value_limit().into()]))
            .await?;
        Value::decode(&body, self.config.value_limit())
            .map_err(|problem| SandboxError::Variable { name: name.into(), problem }.into())
    }

    /// Deletes a global variable. A missing one is a `NameError`.
    pub async fn delete_variable(&mut self, name: &str) -> Result<()> {
        self.variables.remove(name);
        self.call(request("delete_variable", [name.into()])).await.map(drop)
    }

    /// The names of the global variables, without modules, functions and classes.
    pub async fn variable_names(&mut self) -> Result<Vec<String>> {
        let body = self.call(request("variable_names", [])).await?;
        Ok(self.names(&body))
    }

    /// Encodes them all before any is sent, so that a refusal changes nothing.
    fn encode_variables(
        &self,
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<Value>)>,
    ) -> Result<Vec<(String, Bytes)>, SandboxError> {
        let encode = |name: String, value: Value| {
            let parts = [&"set_variable".into(), &name.as_str().into(), &value];
            match Encoder::tuple(&parts, self.config.value_limit()) {
                Ok(request) => Ok((name, request)),
                Err(problem) => Err(SandboxError::Variable { name, problem }),
            }
        };
        variables.into_iter().map(|(name, value)| encode(name.into(), value.into())).collect()
    }

    async fn set_variables(&mut self, variables: &[(String, Bytes)]) -> Result<()> {
        for group in batches(variables, |(_, request)| request) {
            self.call(batch(group.iter().map(|(_, request)| request))).await?;
            for (name, request) in group {
                if self.tool_globals.remove(name) {
                    self.known_tools = None;
                    self.offer_introduction()?;
                }
                self.variables.insert(name.clone(), request.clone());
            }
        }
        Ok(())
    }
}
