"""The runs as people see them: headless Chromium on a real MLflow server."""

import shutil

from playwright.sync_api import expect, sync_playwright

from support import cli, free_port, loans, log_sklearn, mlflow_server, watch

MARKUP = "<img src=x onerror=document.title='ran'> **bold** [link](http://127.0.0.1:9) | $x^$"


def test_the_monitor_and_a_batchs_page(empty_store, use_store, lender, installed, tmp_path):
    shutil.copy(empty_store, tmp_path)
    with mlflow_server(tmp_path, port := free_port()), sync_playwright() as playwright:
        use_store(f"http://127.0.0.1:{port}")
        log_sklearn(lender.model, lender.example, "loans")
        loans(3000, seed=1).assign(shop=MARKUP).to_csv("reference.csv", index=False)
        cli(
            "init --model models:/loans/1 --reference reference.csv --target outcome --positive "
            "default --id loan --slice shop"
        )
        for day in range(3):
            watch(loans(2000, seed=2 + day, shift=day / 2).assign(shop=MARKUP), f"day{day}.csv")
        loans(500, seed=9).assign(shop=MARKUP, region=MARKUP).to_csv("odd.csv", index=False)
        cli("watch --batch odd.csv")
        links = cli("status").one["links"]
        flags = [
            "--disable-gpu",
            "--disable-quic",
            "--disable-background-networking",
            "--disable-component-update",
        ]
        page = playwright.chromium.launch(
            executable_path=installed("chromium"), args=flags
        ).new_page(viewport={"width": 1280, "height": 900})
        page.route(
            lambda url: url.startswith("http") and not url.startswith(f"http://127.0.0.1:{port}/"),
            lambda route: route.abort(),
        )
        expect.set_options(timeout=60_000)

        page.goto(links["Charts"].replace("/model-metrics", ""))
        expect(page.get_by_text("Monitor loans: alarm")).to_be_visible()
        expect(page.get_by_text(f"worst in shop = {MARKUP}").first).to_be_visible()
        expect(page.get_by_role("link", name="Latest report")).to_be_attached()

        target = page.get_by_role("link", name="Dashboard").get_attribute("href")
        page.goto(f"http://127.0.0.1:{port}/{target}")
        frame = page.frame_locator("iframe").first
        expect(frame.get_by_text("alarms are open as of odd.csv")).to_be_visible()
        expect(frame.get_by_role("img", name="Shift").locator("circle")).to_have_count(4)
        expect(frame.get_by_role("img", name="Inputs")).to_contain_text("region")
        expect(frame.get_by_role("img", name="Slices")).to_contain_text(MARKUP)
        assert frame.locator("html").evaluate("page => page.scrollWidth <= page.clientWidth")
        assert frame.locator("html").evaluate("() => document.title") != "ran"

        page.goto(links["Charts"].partition("/runs/")[0] + "/runs?workflowType=machine_learning")
        expect(page.get_by_text("loans: ALARM (input").first).to_be_visible()

        page.goto(links["Charts"])
        expect(page.get_by_role("heading", name="accuracy", exact=True)).to_be_visible()
        expect(page.locator(".js-plotly-plot .scatterlayer .trace").first).to_be_attached()

        page.goto(links["Latest report"])
        expect(frame.locator(".alarm").first).to_contain_text("`region`")
        expect(frame.get_by_text("calibration has become worse")).to_be_visible()
        expect(frame.get_by_role("cell", name=MARKUP).first).to_be_visible()
        assert (
            frame.locator("img")
            .evaluate_all("all => all.map(each => each.naturalWidth > 0)")
            .count(True)
            == frame.locator("img").count()
            >= 3
        )
        assert frame.locator("html").evaluate("page => page.scrollWidth <= page.clientWidth")

        page.goto(links["Latest report"].replace("report.html", "evidently.html"))
        page.reload()  # the UI keeps its chosen file when only the address's fragment changes
        expect(frame.get_by_text("decide no alarm")).to_be_visible()
        expect(frame.get_by_text("Drift in column 'region'").first).to_be_visible()
        assert frame.locator("html").evaluate("() => document.title") != "ran"
