//! A node's data, from an argument, a file or stdin.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use clap::Args;

use crate::context::Context;
use crate::failure::{Exit, Failure, Result};

#[derive(Args)]
#[group(multiple = false)]
pub(crate) struct Data {
    /// The data, or - to read it from stdin. After `--` it is always taken literally
    #[arg(allow_hyphen_values = true)]
    data: Option<OsString>,

    /// Take the data from this file, or from stdin if it is -
    #[arg(long)]
    file: Option<PathBuf>,
}

impl Data {
    pub(crate) fn is_argument(&self) -> bool {
        self.data.is_some()
    }

    pub(crate) fn read(self, context: &Context) -> Result<Option<Vec<u8>>> {
        let read_file = |file: &Path| read_file(context, file);
        let Some(data) = self.data else {
            return self.file.as_deref().map(read_file).transpose();
        };
        let is_literal = context.has_double_dash;
        match data.as_encoded_bytes() {
            b"-" if !is_literal => read_file(data.as_ref()).map(Some),
            [b'-', b'-', b'a'..=b'z', ..] if !is_literal => Err(Failure::usage(format!(
                "there is no option {}; if that is the data, put `--` before it",
                data.display()
            ))),
            _ => Ok(Some(data.into_vec())),
        }
    }
}

fn read_file(context: &Context, file: &Path) -> Result<Vec<u8>> {
    let limit = context.options.max_request_bytes;
    let (mut data, most) = (Vec::new(), (limit as u64).saturating_add(1));
    let read = if file == "-" {
        context.claim_stdin()?;
        io::stdin().take(most).read_to_end(&mut data)
    } else {
        File::open(file).and_then(|file| file.take(most).read_to_end(&mut data))
    };
    if read.map_err(|error| Failure::usage(error).about(file.display()))? > limit {
        let message = format!(
            "the data is over a node's limit of {limit} bytes; raise --max-request-bytes only \
             together with the servers' jute.maxbuffer"
        );
        return Err(Failure::new(Exit::Failed, message));
    }
    Ok(data)
}
