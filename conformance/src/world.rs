//! The fixture of the cases and programs on collectives.

use std::fmt::Debug;
use std::time::Duration;

use bytemuck::Pod;
use gpu_core::backend::CommunicatorOptions;
use gpu_core::{Buffer, Collective, ErrorKind, Result, Stream, Waits};

use crate::Subject;
use crate::check::{Check, Stop, same};
use crate::lab::{Lab, fetch};

/// `N` ranks in this process, each with a stream under `Waits::Explicit`.
pub(crate) struct World<const N: usize> {
    pub ranks: Vec<Collective>,
    pub streams: [Stream; N],
    pub lab: Lab<N>,
}

impl<const N: usize> World<N> {
    /// Runs `case` on the backend's own collectives, and then on the core's way through the host.
    pub fn each(subject: &Subject, case: impl Fn(Self) -> Check) -> Check {
        Lab::<N>::both(subject)?.into_iter().try_for_each(|lab| {
            let ranks = connect(&lab, lab.host.patience)?;
            case(Self {
                ranks,
                streams: lab.stream_on_each(Waits::Explicit)?,
                lab,
            })
        })
    }

    /// Gives each rank a buffer of its `input`, has it make `call`, and compares with `expected`.
    #[track_caller]
    pub fn gives<T: Pod + PartialEq + Debug>(
        &self,
        input: impl Fn(usize) -> Vec<T>,
        call: impl Fn(&Collective, &Stream, &mut Buffer<T>) -> Result<()>,
        expected: impl Fn(usize) -> Vec<T>,
    ) -> Check {
        for (rank, found) in self.run(input, call)?.iter().enumerate() {
            same(found, &expected(rank))?;
        }
        Ok(())
    }

    #[track_caller]
    pub fn run<T: Pod>(
        &self,
        input: impl Fn(usize) -> Vec<T>,
        call: impl Fn(&Collective, &Stream, &mut Buffer<T>) -> Result<()>,
    ) -> Check<Vec<Vec<T>>> {
        let mut buffers = Vec::new();
        for (rank, stream) in self.ranks.iter().zip(&self.streams) {
            let mut buffer = stream.upload(&input(rank.rank()))?;
            call(rank, stream, &mut buffer)?;
            buffers.push(buffer);
        }
        Ok(self
            .streams
            .iter()
            .zip(&buffers)
            .map(|(stream, buffer)| fetch(stream, buffer))
            .collect::<Result<_>>()?)
    }
}

pub(crate) fn connect<const N: usize>(lab: &Lab<N>, timeout: Duration) -> Check<Vec<Collective>> {
    match Collective::connect(
        &lab.devices,
        &CommunicatorOptions::default().with_timeout(timeout),
    ) {
        // No capability claims the library behind a backend's collectives.
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            Err(Stop::Unsupported(error.to_string()))
        }
        outcome => Ok(outcome?),
    }
}
