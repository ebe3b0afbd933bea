"""The server's page, in Chromium."""

import re
import signal

from playwright.sync_api import expect

from tests.support.browser import MARKUP, NEEDS_CHROMIUM, chromium_page
from tests.support.commands import Command, before_call, wait_for
from tests.support.runs import exchange
from tests.support.server import KEY, address_of, load_of, serving

pytestmark = NEEDS_CHROMIUM
WHOLE = "The colour of the kettle is red. It stood by the barn."
expect.set_options(timeout=30_000)


def address(client):
    return f"http://127.0.0.1:{client.base_url.port}/"


def set_option(page, name, value):
    page.locator("details").evaluate("details => details.open = true")
    page.get_by_label(name).fill(str(value))


def result(page):
    expect(page.locator("#stats")).to_have_attribute("aria-busy", "false")
    return page.locator(".turn").last


def test_a_chat_by_keyboard_on_a_phone_with_a_key(chat_run):
    question, answer = (turn["content"] for turn in exchange("owl"))
    with serving(chat_run, "--temperature", 0) as client, chromium_page(bypass_csp=False) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(address(client))
        for typed, said in (("wrong", "needs its API key"), (KEY, "That key is wrong")):
            expect(page.get_by_role("alert")).to_contain_text(said)
            page.keyboard.press("Control+A")
            page.keyboard.type(f"{typed}\n")
        expect(page.locator("#prompt")).to_be_focused()
        expect(page.get_by_label("Fill and rewrite")).to_be_hidden()
        page.keyboard.type(f"{question}\n")
        expect(result(page)).to_have_text(answer)
        expect(page.locator("#stats")).to_contain_text("tokens a pass")
        assert len({t.get_attribute("style") for t in page.locator(".token").all()}) > 3
        page.get_by_label("Replay").press("Home")
        expect(result(page)).to_have_text(re.compile("^░+$"))
        page.get_by_label("Replay").press("ArrowRight")
        expect(page.locator(".token")).to_have_count(1)
        page.get_by_label("Replay").press("End")
        page.locator("#prompt").fill("word " * 200)
        page.locator("#prompt").press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("Start a new chat")
        expect(page.locator("#prompt")).to_have_value("word " * 200)
        set_option(page, "Seed", 1)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert all(url.startswith(address(client)) for url in requests)


def test_marked_words_and_gaps_are_written_and_text_stays_text(facts_run):
    with serving(facts_run, "--temperature", 0, key="") as client, chromium_page() as page:
        page.goto(address(client))
        page.get_by_label("Fill and rewrite").check()
        page.locator("#prompt").fill(WHOLE.replace("red", "blue"))
        for key in ["Tab", *["ArrowRight"] * 6, "Space", "Control+Enter"]:
            page.keyboard.press(key)
        expect(result(page)).to_have_text(WHOLE)
        expect(page.locator(".token")).to_have_text(["red"])
        page.locator("#prompt").fill(f"😀 {MARKUP[:30]} The colour of the kettle ")
        page.get_by_role("button", name="Insert a gap").click()
        page.keyboard.type(". It stood by the barn.")
        page.get_by_role("button", name="Fill", exact=True).click()
        expect(result(page)).to_contain_text(f"😀 {MARKUP[:30]} The colour of the kettle")
        assert page.locator("img, main script").count() == 0 and page.title() == "facts"
        page.get_by_label("Complete").check()
        page.locator("#prompt").fill("The colour of the wagon is ")
        page.locator("#prompt").press("Control+Enter")
        assert result(page).text_content().startswith("The colour of the wagon is blue.")


def test_stop_frees_the_sequence_and_a_server_that_is_gone_is_named(chat_run, tmp_path):
    gate = tmp_path / "gate"
    body = f"while calls > 3 and not Path({str(gate)!r}).exists(): time.sleep(0.01)"
    with chromium_page() as page:
        with serving(
            chat_run, hook=before_call("clanker.model:Runner.step", body), key=""
        ) as client:
            page.goto(address(client))
            page.locator("#prompt").fill(exchange("owl")[0]["content"])
            page.get_by_role("button", name="Send").click()
            expect(page.locator(".token")).to_have_count(3)
            page.get_by_role("button", name="Stop").click()
            expect(page.locator("#stats")).to_contain_text("Stopped")
            gate.touch()
            wait_for(lambda: load_of(client)["active"] == 0)
        page.locator("#prompt").fill("Hello")
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_chat_web_opens_the_page_with_its_system_message(chat_run, tmp_path):
    opened = tmp_path / "opened"
    hook = (
        f"import webbrowser, pathlib\nwebbrowser.open = pathlib.Path({str(opened)!r}).write_text\n"
    )
    command = Command("chat", chat_run, "--web", "--system", "Be <b> & brief", hook=hook)
    url = address_of(command)
    wait_for(lambda: opened.exists() and opened.read_text() == url)
    with chromium_page() as page:
        page.goto(url)
        expect(page.get_by_label("System message")).to_have_value("Be <b> & brief")
    command.send(signal.SIGINT)
    assert "Traceback" not in command.wait().err
