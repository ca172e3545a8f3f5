"""Reports and exports over HTTP, and the review page in a real browser."""

import base64
import json

import lxml.html
import pytest
from playwright.sync_api import expect

from cytoserve.data.io.reading import read_sample
from cytoserve.serving.http import review_routes
from tests.support.reports.unsafe_names import LABEL, MARKERS
from tests.support.serving.patient_names import PATIENT_NAME, contains_patient_name

API_KEY = "k" * 24
REPORT_TARGET = "/v1/report?model=cll/1"
EXPORT_TARGET = "/v1/export?model=cll/1&format=fcs"
# Counts the pixels of a canvas that have the colour of highlighted cells.
COUNT_RED_PIXELS_SCRIPT = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((red, index) => index % 4 === 0 && red > 200 && data[index + 1] < 60).length;
}"""

expect.set_options(timeout=60_000)


@pytest.mark.parametrize("target", [REPORT_TARGET, EXPORT_TARGET])
def test_review_routes_are_authenticated_limited_and_audited(start_server, fcs_content, target):
    server = start_server(api_keys=f"lab:{API_KEY}", max_upload_mb=1)
    url = f"{target}&case={PATIENT_NAME}"
    responses = [server.client.post(url, content=fcs_content)]
    for body in (fcs_content, b"FCS3.1 cut short", bytes(2 << 20)):
        responses.append(server.client.post(url, content=body, headers={"Authorization": f"Bearer {API_KEY}"}))
    assert [response.status_code for response in responses] == [401, 200, 422, 413]
    assert responses[1].headers["cache-control"] == "no-store"
    records = server.read_audit_records()
    assert [record["outcome"] for record in records] == ["unauthorized", "ok", "bad_fcs", "too_large"]
    assert (records[1]["caller"], records[1]["route"]) == ("lab", target.partition("?")[0])
    assert records[1]["sha256"] == [read_sample(fcs_content).sha256]
    assert not contains_patient_name(json.dumps(records).encode() + str(responses[1].headers).encode())


def test_report_of_several_visits_shows_last_visit_and_time_course(start_server, cll):
    server = start_server()
    earlier_content = cll.with_name("S001.fcs").read_bytes()
    later_content = cll.with_name("S002.fcs").read_bytes()
    response = server.client.post(REPORT_TARGET, files=[("@v10", later_content), ("@v9", earlier_content)])
    document = lxml.html.fromstring(response.raise_for_status().text)
    assert [row[0].text for row in document.xpath("//*[@id='course']//tr[td]")] == ["v9", "v10"]
    visible_text = " ".join(document.xpath("//main//text()[not(parent::script)]"))
    assert "Cells, visit v10" in " ".join(visible_text.split())
    assert server.read_audit_records()[0]["visit_results"][0]["label"] == "cll"
    response = server.client.post(REPORT_TARGET, files=[("@v10", later_content), ("file", earlier_content)])
    assert response.json()["error"]["code"] == "unknown_visit"


def test_export_requires_one_sample_within_size_limit(start_server, two_tubes, monkeypatch):
    server = start_server()
    files = [("file", two_tubes.with_name(f"Zebedee1_{tube}.fcs").read_bytes()) for tube in "BA"]

    def post_export(**query):
        query |= {"model": "tubes/1", "format": "fcs", "covariates": '{"age": 50, "sex": "f"}'}
        return server.client.post("/v1/export", params=query, files=files)

    assert [read_sample(post_export(sample=number).content).channels[0].name for number in (1, 2)] == ["CD3", "CD14"]
    assert [post_export().status_code, post_export(sample=3).status_code] == [422, 422]
    monkeypatch.setattr(review_routes, "MAX_EXPORTED_VALUES", 1000)
    assert post_export(sample=1).status_code == 413


def drop_file(page, filename, content):
    """Dispatch a drag-and-drop event with one file to the page's drop zone."""
    data_transfer = page.evaluate_handle(
        """([filename, encoded]) => {
            const transfer = new DataTransfer();
            const bytes = Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
            transfer.items.add(new File([bytes], filename));
            return transfer;
        }""",
        [filename, base64.b64encode(content).decode()],
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": data_transfer})


def focus_with_tab_key(page, locator):
    for _ in range(40):
        if locator.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"40 Tab presses did not focus {locator}")


def test_case_review_works_with_api_key_and_keyboard_only(start_server, cll, page):
    server = start_server(api_keys=API_KEY)
    page.goto(str(server.client.base_url))
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("does not accept this key")
    page.keyboard.press("Control+A")
    page.keyboard.type(f"{API_KEY}\n")
    expect(page.get_by_label("Model")).to_be_focused()
    page.keyboard.type("cll/1")
    with page.expect_file_chooser() as chooser:
        focus_with_tab_key(page, page.locator("#files"))
        page.keyboard.press("Space")
    chooser.value.set_files(cll.with_name("S001.fcs"))
    focus_with_tab_key(page, page.get_by_role("button", name="Make the report"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("The call is cll")

    focus_with_tab_key(page, page.get_by_role("button", name="FCS with scores"))
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    assert download.value.suggested_filename == "S001.scored.fcs"
    assert "cytoserve_score" in [channel.name for channel in read_sample(download.value.path()).channels]

    report = page.frame_locator("#report")
    canvas = report.locator("canvas").first
    expect(canvas).to_have_attribute("aria-label", "Dot plot of SSC-A against CD45")
    initial_pixel_count = canvas.evaluate(COUNT_RED_PIXELS_SCRIPT)
    focus_with_tab_key(page, report.get_by_label("Plot 1, x axis"))
    page.keyboard.type("CD19")
    expect(canvas).to_have_attribute("aria-label", "Dot plot of SSC-A against CD19")
    assert initial_pixel_count > 100
    assert canvas.evaluate(COUNT_RED_PIXELS_SCRIPT) != initial_pixel_count
    assert page.locator("#report").bounding_box()["height"] >= report.locator("body").bounding_box()["height"]
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0


def test_names_are_escaped_and_errors_replace_report(start_server, unsafe_sample_path, page):
    server = start_server(max_upload_mb=1)
    dialogs = []
    page.on("dialog", lambda dialog: dialogs.append(dialog.dismiss()))
    page.goto(str(server.client.base_url))
    submit_button = page.get_by_role("button", name="Make the report")
    alert = page.get_by_role("alert")
    page.get_by_label("Model").select_option("unsafe-names/1")
    submit_button.click()
    expect(alert).to_contain_text("Choose the case's files")

    drop_file(page, unsafe_sample_path.name, unsafe_sample_path.read_bytes())
    submit_button.click()
    report = page.frame_locator("#report")
    expect(report.locator("#call")).to_have_text(LABEL)
    expect(report.locator("h1")).to_have_text(unsafe_sample_path.name)
    expect(report.get_by_label("Plot 1, x axis").locator("option")).to_have_text([*MARKERS, "Cell score"])
    assert report.locator("img").count() == page.locator("img").count() == 0
    for label, signature in {"Save the report": b"<!doctype", "Gating-ML": b"<?xml", "AnnData": b"\x89HDF"}.items():
        with page.expect_download() as download:
            page.get_by_role("button", name=label).click()
        assert download.value.path().read_bytes().startswith(signature)

    page.get_by_label("Model").select_option("cll/1")
    expect(page.locator("#result")).to_be_hidden()
    submit_button.click()
    expect(alert).to_contain_text(f"Error (missing_markers): {unsafe_sample_path.name}: ")
    for content, code in {b"FCS3.1 cut short": "bad_fcs", bytes(1_100_000): "too_large"}.items():
        drop_file(page, "other.fcs", content)
        submit_button.click()
        expect(alert).to_contain_text(code)
    assert dialogs == []


def test_upload_can_be_cancelled_and_connection_errors_are_shown(start_server, fcs_content, page):
    page.goto(str(start_server().client.base_url))
    submit_button = page.get_by_role("button", name="Make the report")
    expect(submit_button).to_be_visible()
    pending_routes = []
    page.route("**/v1/report*", lambda route: pending_routes.append(route))
    drop_file(page, "case.fcs", fcs_content)
    submit_button.click()
    expect(page.get_by_role("progressbar")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("status")).to_have_text("Cancelled.")
    expect(page.get_by_role("progressbar")).to_be_hidden()

    page.route("**/v1/report*", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"))
    submit_button.click()
    expect(page.get_by_role("alert")).to_contain_text("status 502")
    page.route("**/v1/report*", lambda route: route.abort())
    submit_button.click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_new_files_clear_previous_case_fields(start_server, fcs_content, page):
    page.goto(str(start_server().client.base_url))
    page.get_by_text("Case id, covariates and compensation").click()
    page.get_by_label("Case id").fill("first")
    drop_file(page, "first.fcs", fcs_content)
    expect(page.get_by_label("Case id")).to_have_value("first")
    page.get_by_label("Covariates").fill("age=61")
    page.get_by_label("already compensated").check()
    page.locator("#keywords").evaluate("checkbox => { checkbox.checked = true; }")

    drop_file(page, "second.fcs", fcs_content)
    for selector in ("#name", "#covariates"):
        expect(page.locator(selector)).to_have_value("")
    for selector in ("#compensated", "#keywords"):
        expect(page.locator(selector)).not_to_be_checked()
