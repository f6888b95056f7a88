//! Tables and wrapped lines, as the commands and the benchmark print them.

use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, Width, presets};
pub use textwrap::core::display_width;

/// Every report fits this many columns.
pub const WIDTH: usize = 80;

/// `text` as lines that fit, the first after `first` and the others after `rest`.
pub fn wrap(text: &str, first: &str, rest: &str) -> Vec<String> {
    let options = textwrap::Options::new(WIDTH)
        .initial_indent(first)
        .subsequent_indent(rest)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(text, options).into_iter().map(String::from).collect()
}

/// `text` as lines of up to `width` columns, for a pane.
pub fn wrap_to(text: &str, width: u16) -> Vec<String> {
    textwrap::wrap(text, usize::from(width).max(1)).into_iter().map(String::from).collect()
}

pub struct Column<'a> {
    title: &'a str,
    alignment: CellAlignment,
    min_width: u16,
}

/// A column of text.
pub fn left(title: &str) -> Column<'_> {
    Column { title, alignment: CellAlignment::Left, min_width: 0 }
}

/// A column of figures.
pub fn right(title: &str) -> Column<'_> {
    Column { alignment: CellAlignment::Right, ..left(title) }
}

impl Column<'_> {
    /// So that the tables of several GPUs line up.
    #[must_use]
    pub fn at_least(self, width: u16) -> Self {
        Self { min_width: width, ..self }
    }
}

pub struct Table(comfy_table::Table);

impl Table {
    /// With `gap` spaces between the columns.
    pub fn new(columns: &[Column], gap: u16, rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING).set_header(columns.iter().map(|column| column.title));
        for (drawn, column) in table.add_rows(rows).column_iter_mut().zip(columns) {
            drawn.set_cell_alignment(column.alignment);
            drawn.set_padding((0, gap));
            if column.min_width > 0 {
                let padded = Width::Fixed(column.min_width + gap);
                drawn.set_constraint(ColumnConstraint::LowerBoundary(padded));
            }
        }
        Self(table)
    }

    /// Wraps long cells, so that the table fits [`WIDTH`].
    #[must_use]
    pub fn wrapped(mut self) -> Self {
        let width = WIDTH.try_into().unwrap_or(u16::MAX);
        self.0.set_content_arrangement(ContentArrangement::Dynamic).set_width(width);
        self
    }

    /// The titles, and then one line for each row unless the table is wrapped.
    pub fn lines(&self, indent: &str) -> Vec<String> {
        self.0.lines().map(|line| format!("{indent}{}", line.trim_end())).collect()
    }
}
