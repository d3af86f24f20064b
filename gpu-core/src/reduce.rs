use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::error::error;

/// How a collective combines the ranks' elements. Integers wrap.
///
/// It parses from its name in any letter case, and from NCCL's: `sum`, `ncclSum`, `avg`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Reduce {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// The sum over the number of ranks. Integers round toward zero.
    Average,
}

impl fmt::Display for Reduce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::Average => "average",
        })
    }
}

impl FromStr for Reduce {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().to_ascii_lowercase();
        match name.strip_prefix("nccl").unwrap_or(&name) {
            "sum" => Ok(Self::Sum),
            "product" | "prod" => Ok(Self::Product),
            "min" => Ok(Self::Min),
            "max" => Ok(Self::Max),
            "average" | "avg" | "mean" => Ok(Self::Average),
            _ => Err(error!(
                InvalidArgument,
                "{text:?} is no reduction; use sum, product, min, max or average"
            )),
        }
    }
}
