//! The collectives in which each pair of ranks compares the block that it exchanges.

#![forbid(unsafe_code)]

use super::Ring;
use crate::error::{Result, count_of_ranks, ensure};
use crate::monitor::CallKind;
use crate::tensor::{TensorView, TensorViewMut};

impl Ring<'_> {
    /// Joins all inputs in the output of `root`, in ring order. The other ranks' outputs are not
    /// touched, and may be empty.
    #[track_caller]
    pub fn gather<'t>(
        &self,
        input: impl Into<TensorView<'t>>,
        output: impl Into<TensorViewMut<'t>>,
        root: usize,
    ) -> Result<()> {
        let (input, mut output) = (input.into(), output.into());
        self.check_member("the root", root)?;
        let mut exchange = self.exchange();
        exchange.send(input, root)?;
        if self.rank() == root {
            let (needed, given) = (self.size() * input.numel(), *output.view().spec());
            ensure!(
                given.dtype == input.dtype() && output.view().numel() == needed,
                "gather of {} on {} needs an output of {needed} {}, not {given}",
                input.spec(),
                count_of_ranks(self.size()),
                input.dtype()
            );
            for peer in 0..self.size() {
                exchange.recv(output.take_front(input.numel())?.reshape(input.dims())?, peer)?;
            }
        }
        exchange.run_as(CallKind::Gather, Some(root))
    }

    /// An all-to-all with blocks of any size. The input holds `send_rows[j]` rows for rank `j`, and
    /// the output takes `recv_rows[j]` rows from it, in ring order. Rows lie along the first axis, so
    /// those of a slice are its elements.
    ///
    /// All members call this, also one whose blocks happen to be equal.
    ///
    /// ```
    /// let runtime = ringops::Runtime::from_env()?;
    /// let ring = runtime.world()?;
    /// // Rank j gets j + 1 elements from every rank.
    /// let (send_rows, recv_rows) = (Vec::from_iter(1..=ring.size()), vec![ring.rank() + 1; ring.size()]);
    /// let input = vec![ring.rank() as u32; send_rows.iter().sum()];
    /// let mut output = vec![0_u32; recv_rows.iter().sum()];
    /// ring.all_to_all_ragged(&input, &send_rows, &mut output, &recv_rows)?;
    /// assert_eq!(output.last(), Some(&(ring.size() as u32 - 1)));
    /// # Ok::<(), ringops::Error>(())
    /// ```
    #[track_caller]
    pub fn all_to_all_ragged<'t>(
        &self,
        input: impl Into<TensorView<'t>>,
        send_rows: &[usize],
        output: impl Into<TensorViewMut<'t>>,
        recv_rows: &[usize],
    ) -> Result<()> {
        let (input, mut output) = (input.into(), output.into());
        let (sent, received) = (self.cut(&input, send_rows)?, self.cut(output.view(), recv_rows)?);
        let (mut exchange, mut offset) = (self.exchange(), 0);
        for (peer, (sent, received)) in sent.into_iter().zip(received).enumerate() {
            let counts = [&sent, &received].map(|dims| dims.iter().product::<usize>());
            exchange.send(input.partial(offset, counts[0])?.reshape(&sent)?, peer)?;
            exchange.recv(output.take_front(counts[1])?.reshape(&received)?, peer)?;
            offset += counts[0];
        }
        exchange.run_as(CallKind::AllToAll, None)
    }

    /// The dimensions of each member's block, if `rows` has a count for each and covers the tensor.
    pub(crate) fn cut(&self, tensor: &TensorView<'_>, rows: &[usize]) -> Result<Vec<Vec<usize>>> {
        let total = rows.iter().try_fold(0_usize, |total, &rows| total.checked_add(rows));
        ensure!(
            rows.len() == self.size() && total.is_some() && tensor.dims().first() == total.as_ref(),
            "the row counts {rows:?} do not cut {} for {}",
            tensor.spec(),
            count_of_ranks(self.size())
        );
        Ok(rows.iter().map(|&rows| [&[rows], &tensor.dims()[1..]].concat()).collect())
    }
}
