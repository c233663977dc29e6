//! The Wasm backend's costs through the Rust API, with default settings: `cargo bench`.

mod timing;

use pinfold::{Backend, Result, Sandbox, Tool, Value};

use self::timing::{private_kib, report, time};

const SMALL_STEP: &str = "n = n + 1\nn * 2";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut sandbox = start().await?;
    sandbox.run("n = 0").await?;
    report("small step", 1, &time(20_000, async || sandbox.run(SMALL_STEP).await.map(drop)).await?);

    let calls = "for i in range(1000):\n    echo(i)";
    report("tool call", 1000, &time(100, async || sandbox.run(calls).await.map(drop)).await?);

    report("fork and a step", 1, &time(5000, async || fork(&mut sandbox).await).await?);

    sandbox.run("blocks = [bytes([i % 251]) * 2**20 for i in range(500)]").await?;
    report(
        "small step, holding 500 MiB",
        1,
        &time(200_000, async || sandbox.run(SMALL_STEP).await.map(drop)).await?,
    );
    report(
        "fork and a step, holding 500 MiB",
        1,
        &time(200, async || fork(&mut sandbox).await).await?,
    );
    sandbox.cleanup().await?;

    let cycle = async || {
        let mut sandbox = start().await?;
        assert_eq!(sandbox.run("1 + 1").await?.output, Value::Int(2));
        sandbox.cleanup().await
    };
    report("create, run, close", 1, &time(5000, cycle).await?);

    many_at_once(2000).await
}

async fn start() -> Result<Sandbox> {
    let echo = Tool::new(|call| call.bind(&["value"]).map(|[value]| value));
    Sandbox::builder().backend(Backend::Wasm).tool("echo", echo).start().await
}

async fn fork(parent: &mut Sandbox) -> Result<()> {
    let mut twin = parent.fork().await?;
    twin.run(SMALL_STEP).await?;
    twin.cleanup().await
}

async fn many_at_once(count: u32) -> Result<()> {
    let before = private_kib(std::process::id())?;
    let mut alive = Vec::new();
    let create = async || {
        let mut sandbox = start().await?;
        sandbox.run(&format!("mine = {}", alive.len())).await?;
        alive.push(sandbox);
        Ok(())
    };
    report("create and run, all kept alive", 1, &time(count, create).await?);
    for (index, sandbox) in alive.iter_mut().enumerate() {
        assert_eq!(sandbox.run("mine").await?.output, index.into());
    }
    println!(
        "{count} sandboxes alive: {} KiB private each",
        (private_kib(std::process::id())? - before) / u64::from(count)
    );
    Ok(())
}
