//! What a user may ask to have installed.

use crate::SandboxError;

/// Import names that differ from their distribution's.
const ALIASES: &[(&str, &str)] = &[
    ("Bio", "biopython"),
    ("Crypto", "pycryptodome"),
    ("OpenSSL", "pyopenssl"),
    ("PIL", "pillow"),
    ("bs4", "beautifulsoup4"),
    ("cv2", "opencv-python-headless"),
    ("dateutil", "python-dateutil"),
    ("docx", "python-docx"),
    ("dotenv", "python-dotenv"),
    ("fitz", "pymupdf"),
    ("jwt", "pyjwt"),
    ("mpl_toolkits", "matplotlib"),
    ("pptx", "python-pptx"),
    ("skimage", "scikit-image"),
    ("sklearn", "scikit-learn"),
    ("yaml", "pyyaml"),
];

/// Distributions that are imported by their own name, and so well known that it is no guess.
const NAMESAKES: &[&str] = &[
    "matplotlib",
    "networkx",
    "numpy",
    "openpyxl",
    "pandas",
    "plotly",
    "pyarrow",
    "requests",
    "scipy",
    "seaborn",
    "statsmodels",
    "sympy",
    "tabulate",
];

/// The distribution behind a well-known top-level module.
pub fn well_known_distribution(module: &str) -> Option<&'static str> {
    let namesake = NAMESAKES.iter().copied().find(|&name| name == module);
    namesake.or_else(|| ALIASES.iter().find(|(alias, _)| *alias == module).map(|&(_, name)| name))
}

/// A distribution's name, with any extras, versions and markers. Never an option, a path or a URL.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Requirement {
    pub(crate) name: String,
    rest: String,
}

impl Requirement {
    pub(crate) fn parse(text: &str) -> Result<Self, SandboxError> {
        const ARCHIVES: [&str; 7] = ["bz2", "gz", "tar", "tgz", "whl", "xz", "zip"];
        let text = text.trim();
        let in_name = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let (name, rest) = text.split_at(text.find(|c| !in_name(c)).unwrap_or(text.len()));
        let is_plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.ends_with(|c: char| c.is_ascii_alphanumeric())
            && !name.rsplit_once('.').is_some_and(|(_, extension)| ARCHIVES.contains(&extension))
            && rest.trim_start().chars().next().is_none_or(|c| "[(<>=!~;".contains(c))
            && rest.chars().all(|c| in_name(c) || "[](),<>=!~*+; '\"".contains(c))
            && !rest.contains(" -");
        if !is_plain {
            return Err(SandboxError::Config(format!(
                "{text:?} is not a requirement; give a name and perhaps versions, as in \"pandas>=2\""
            )));
        }
        Ok(Self { name: well_known_distribution(name).unwrap_or(name).into(), rest: rest.into() })
    }

    /// Whether `other` is the same distribution, in any version, and has no further extras.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let canonical = |name: &str| name.trim().to_lowercase().replace(['_', '.'], "-");
        let has = |extra| self.extras().any(|own| canonical(own) == canonical(extra));
        canonical(&self.name) == canonical(&other.name) && other.extras().all(has)
    }

    fn extras(&self) -> impl Iterator<Item = &str> {
        let inside =
            self.rest.trim_start().strip_prefix('[').and_then(|rest| rest.split(']').next());
        inside.into_iter().flat_map(|names| names.split(','))
    }
}

impl std::fmt::Display for Requirement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.name, self.rest)
    }
}
