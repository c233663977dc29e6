//! Shows a sandbox's output. On a terminal it stays text: control sequences are spelled out.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use tokio::signal::unix::{SignalKind, signal};

use super::{CODE_FAILED, OTHER_FAILURE};
use crate::{CodeOutput, Display, Error, Object, Output, Result, Sandbox, Value};

/// The libraries whose values only the kernel can put into words.
pub(super) const LACKING: [&str; 2] = ["numpy", "pandas"];

/// Runs a step that Ctrl-C stops. With `live` it is for a person, who sees its output as it comes.
pub(super) async fn run_step(sandbox: &mut Sandbox, code: &str, live: bool) -> Result<CodeOutput> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    let (canceller, on_closed_pipe) = (sandbox.canceller(), sandbox.canceller());
    let mut step = std::pin::pin!(async {
        let on_output = move |output: Output<'_>| {
            // As in `pinfold run ... | head`.
            if live && show(output).is_err() {
                on_closed_pipe.cancel();
            }
        };
        let step = sandbox.run_streaming(code, on_output).await?;
        if live { sandbox.make_readable(step, &LACKING).await } else { Ok(step) }
    });
    loop {
        tokio::select! {
            outcome = &mut step => return outcome,
            _ = interrupts.recv() => canceller.cancel(),
        }
    }
}

fn show(output: Output<'_>) -> io::Result<()> {
    match output {
        Output::Stdout(text) => write(io::stdout(), text),
        Output::Stderr(text) => write(io::stderr(), text),
        Output::Display(display) => match save_image(display) {
            Ok(Some(path)) => {
                write(io::stderr(), &format!("pinfold: image saved to {}\n", path.display()))
            }
            Ok(None) => print_line(&display.text),
            Err(error) => {
                write(io::stderr(), &format!("pinfold: could not save an image: {error}\n"))
            }
        },
    }
}

/// Writes an image to a new file in the current folder. Anything else gives `None`.
fn save_image(display: &Display) -> io::Result<Option<PathBuf>> {
    let extension = match display.mime.as_str() {
        "image/png" => "png",
        "image/jpeg" => "jpg",
        "image/svg+xml" => "svg",
        _ => return Ok(None),
    };
    let mut number = 0;
    loop {
        number += 1;
        let path = std::path::absolute(format!("figure-{number}.{extension}"))?;
        match fs_err::File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            file => return file?.write_all(&display.data).map(|()| Some(path)),
        }
    }
}

/// Prints a step's value with `format`, unless it is `None`. An image is saved instead.
pub(super) fn print_value(value: &Value, format: impl Fn(&Value) -> String) -> io::Result<()> {
    match (value, as_image(value)) {
        (Value::None, _) => Ok(()),
        (_, Some(image)) => show(Output::Display(&image)),
        (value, None) => print_line(&format(value)),
    }
}

pub(super) fn as_image(value: &Value) -> Option<Display> {
    let data = as_png(value.as_object()?)?.into();
    Some(Display { mime: "image/png".into(), data, text: String::new() })
}

fn as_png(object: &Object) -> Option<Vec<u8>> {
    let Object::Image { mode, width, height, pixels, .. } = object else { return None };
    let mut png = Vec::new();
    let mut encoder =
        png::Encoder::new(&mut png, (*width).try_into().ok()?, (*height).try_into().ok()?);
    encoder.set_color(match mode.as_str() {
        "L" => png::ColorType::Grayscale,
        "LA" => png::ColorType::GrayscaleAlpha,
        "RGB" => png::ColorType::Rgb,
        "RGBA" => png::ColorType::Rgba,
        _ => return None,
    });
    // The size is the sandbox's word, and the encoder allocates by it.
    (width.checked_mul(*height)? <= pixels.len().try_into().ok()?).then_some(())?;
    encoder.write_header().and_then(|mut writer| writer.write_image_data(pixels)).ok()?;
    Some(png)
}

pub(super) fn print_line(text: &str) -> io::Result<()> {
    write(io::stdout(), &format!("{text}\n"))
}

/// Prints an error, and returns the exit status for it.
pub(super) fn report(error: &Error) -> u8 {
    let text = match error {
        Error::Interpreter(error) if error.traceback.is_empty() => format!("{error}\n"),
        Error::Interpreter(error) => format!("{}\n{error}\n", error.traceback),
        Error::Sandbox(error) => format!("pinfold: {error}\n"),
    };
    write(io::stderr(), &text).ok();
    status(error)
}

pub(super) fn status(error: &Error) -> u8 {
    if matches!(error, Error::Interpreter(_)) { CODE_FAILED } else { OTHER_FAILURE }
}

fn write(mut stream: impl Write + IsTerminal, text: &str) -> io::Result<()> {
    let is_unsafe = |c: char| c.is_control() && !matches!(c, '\n' | '\t' | '\r');
    if text.contains(is_unsafe) && stream.is_terminal() {
        let spell =
            |c: char| if is_unsafe(c) { format!("\\x{:02x}", u32::from(c)) } else { c.to_string() };
        stream.write_all(text.chars().map(spell).collect::<String>().as_bytes())?;
    } else {
        stream.write_all(text.as_bytes())?;
    }
    stream.flush()
}
