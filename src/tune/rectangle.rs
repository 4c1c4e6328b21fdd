//! Finds rectangles in a grid of weight size by n.

use itertools::{Itertools, iproduct};

/// One kernel at one size and n.
#[derive(Clone, Copy, PartialEq)]
pub enum Cell {
    /// Upstream picks it already.
    Stock,
    /// An earlier rule gives it this cell.
    Taken,
    /// It may take over, and this is worth so much of the models' time.
    Open(f64),
    Closed,
}

/// Whether every cell of column `n` is one of `kinds`.
fn column_is(band: &[Vec<Cell>], n: usize, kinds: &[Cell]) -> bool {
    band.iter().all(|row| row.get(n).is_some_and(|cell| kinds.contains(cell)))
}

fn runs_already(band: &[Vec<Cell>], n: usize) -> bool {
    column_is(band, n, &[Cell::Stock, Cell::Taken])
}

/// The most valuable rectangle without a closed cell that touches an end of the grid or an n at which its kernel already runs:
/// its value, its first and last size, and its first and last n. Of equals, the smallest.
pub fn best_rectangle(cells: &[Vec<Cell>]) -> Option<(f64, [usize; 2], [usize; 2])> {
    let mut best: Option<(f64, [usize; 2], [usize; 2])> = None;
    let area = |sizes: [usize; 2], ns: [usize; 2]| (sizes[1] - sizes[0] + 1) * (ns[1] - ns[0] + 1);
    for (smallest, largest) in iproduct!(0..cells.len(), 0..cells.len()).filter(|(a, b)| a <= b) {
        let band = &cells[smallest..=largest];
        let column = |n: usize| {
            band.iter().try_fold(0.0, |sum, row| match row[n] {
                Cell::Stock | Cell::Taken => Some(sum),
                Cell::Open(value) => Some(sum + value),
                Cell::Closed => None,
            })
        };
        let columns = (0..band[0].len()).map(column).collect_vec();
        let is_stock = |n: usize| runs_already(band, n);
        for first in 0..columns.len() {
            let (mut value, mut anchored) = (0.0, first == 0 || is_stock(first - 1) || is_stock(first));
            for (last, column) in
                columns.iter().enumerate().skip(first).map_while(|(last, column)| Some((last, (*column)?)))
            {
                value += column;
                anchored |= last + 1 == columns.len() || is_stock(last + 1);
                let (sizes, ns) = ([smallest, largest], [first, last]);
                let better = |(most, old_sizes, old_ns): (f64, _, _)| {
                    value > most + 1e-9 || (value > most - 1e-9 && area(sizes, ns) < area(old_sizes, old_ns))
                };
                if anchored && value > 0.0 && best.is_none_or(better) {
                    best = Some((value, sizes, ns));
                }
            }
        }
    }
    best
}

/// Stretches a range of n to where its kernel already runs, so that the n between two grid points are not left out.
pub fn close_gaps(band: &[Vec<Cell>], [mut first, mut last]: [usize; 2]) -> [usize; 2] {
    while column_is(band, last + 1, &[Cell::Taken]) {
        last += 1;
    }
    while first > 0 && column_is(band, first - 1, &[Cell::Taken]) {
        first -= 1;
    }
    [first - usize::from(first > 0 && runs_already(band, first - 1)), last + usize::from(runs_already(band, last + 1))]
}
