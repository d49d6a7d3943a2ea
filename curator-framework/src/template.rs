//! Typed nodes whose paths follow a pattern.

use std::fmt;

use crate::{Error, ErrorKind, Result, TypedNode, ZPath};

impl<T: 'static> TypedNode<T> {
    /// Describes the nodes below this one whose paths fit `pattern`. In the pattern, a name in
    /// braces is a parameter that stands for any one name. The nodes have this handle's type and
    /// settings.
    ///
    /// ```
    /// # use curator_framework::Curator;
    /// # async fn run(zk: Curator) -> curator_framework::Result<()> {
    /// let quotas = zk.typed::<u32>("/tenants")?.template("{tenant}/quotas/{resource}")?;
    /// let disk = quotas.at(["acme", "disk"])?;
    /// disk.create(&100)?.with_parents().await?;
    /// assert_eq!(disk.path(), "/tenants/acme/quotas/disk");
    /// assert_eq!(quotas.values_in(disk.path()), Some(vec!["acme", "disk"]));
    /// # Ok(())
    /// # }
    /// # curator_test::run_example(&[], async |at| run(Curator::builder(at).connect().await?).await);
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::InvalidPath`], also if braces enclose only a part of a name.
    #[doc(alias = "parseWithIds")]
    pub fn template(&self, pattern: impl AsRef<str>) -> Result<Template<T>> {
        let pattern = ZPath::from_setting(pattern)?;
        let is_broken = |name: &&str| parameter(name).unwrap_or(name).contains(['{', '}']);
        if let Some(name) = names(&pattern).find(is_broken) {
            let detail = format!("in a template, braces must enclose a whole name: {name:?}");
            return Err(Error::not_sent(ErrorKind::InvalidPath, detail));
        }
        Ok(Template { base: self.clone(), pattern })
    }
}

/// A family of [`TypedNode`]s, made by [`TypedNode::template`].
pub struct Template<T> {
    base: TypedNode<T>,
    /// The part of the paths below the base.
    pattern: ZPath,
}

impl<T: 'static> Template<T> {
    /// The node whose path has `values` in place of the parameters, in their order.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] for too few or too many values. [`ErrorKind::InvalidPath`]
    /// for a value that is not one valid name, so a value such as `../other` cannot reach a
    /// different node.
    #[doc(alias = "resolved")]
    pub fn at(&self, values: impl IntoIterator<Item: fmt::Display>) -> Result<TypedNode<T>> {
        let miscount = |amount: &str| {
            let detail = format!("too {amount} values for the template {}", self.pattern);
            Error::not_sent(ErrorKind::InvalidArgument, detail)
        };
        let (mut node, mut values) = (self.base.clone(), values.into_iter());
        for name in names(&self.pattern) {
            node = match parameter(name) {
                Some(_) => node.child(values.next().ok_or_else(|| miscount("few"))?.to_string())?,
                None => node.child(name)?,
            };
        }
        values.next().map_or(Ok(node), |_| Err(miscount("many")))
    }

    /// The values of the parameters in `path`, such as the path of a cache's event. `None` if
    /// `path` does not fit the pattern.
    pub fn values_in<'a>(&self, path: &'a ZPath) -> Option<Vec<&'a str>> {
        let base = self.base.path();
        let mut rest = path.is_within(base).then(|| names(&path[base.len()..]))?;
        let mut values = Vec::new();
        for name in names(&self.pattern) {
            let found = rest.next().filter(|found| *found == name || parameter(name).is_some())?;
            values.extend(parameter(name).map(|_| found));
        }
        rest.next().is_none().then_some(values)
    }
}

fn names(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|name| !name.is_empty())
}

/// What is between the braces, if `name` is a parameter.
fn parameter(name: &str) -> Option<&str> {
    name.strip_prefix('{')?.strip_suffix('}')
}

impl<T> Clone for Template<T> {
    fn clone(&self) -> Self {
        Self { base: self.base.clone(), pattern: self.pattern.clone() }
    }
}

impl<T> fmt::Debug for Template<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Template")
            .field("base", &self.base)
            .field("pattern", &self.pattern)
            .finish()
    }
}
