// Looks at a gateway's dashboard, where the first channel has been used and the second has not.
import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";

const gateway = process.argv[2];
const onPath = process.env.PATH.split(delimiter).map((folder) => join(folder, "chromium"));
const browser = await chromium.launch({ executablePath: onPath.find(existsSync) });

const style = (locator, name) =>
  locator.first().evaluate((element, key) => getComputedStyle(element)[key], name);
const brightness = (colour) => colour.match(/\d+/g).reduce((sum, part) => sum + part / 765, 0);

async function look(colorScheme, width) {
  const page = await browser.newPage({ colorScheme, viewport: { width, height: 800 } });
  const faults = [];
  page.on("console", (message) => faults.push(message.text()));
  page.on("request", (request) => request.url().startsWith(gateway) || faults.push(request.url()));
  await page.goto(`${gateway}/_leeway/`);
  await page.getByRole("link", { name: "Pause" }).click();
  await page.getByRole("link", { name: "Last day" }).click();

  const [used, unused] = await page.locator("section.channel").all();
  assert.match(await unused.innerText(), /No calls yet/);
  assert.match(await used.innerText(), /In line[^]*In flight[^]*Breaker[^]*Spend[^]*Wait[^]*Latency/);
  for (const [legend, drawn] of [["requests", "3"], ["tokens", "4"], ["throttled", "5"]]) {
    const inChart = await style(used.locator(`svg [stroke="#00000${drawn}"]`), "stroke");
    assert.equal(inChart, await style(used.locator(`.legend .${legend}`), "color"));
  }
  const card = brightness(await style(used, "backgroundColor"));
  assert.equal(card < 0.5, colorScheme === "dark");
  assert.ok(Math.abs(card - brightness(await style(used.locator("svg text"), "fill"))) > 0.4);
  assert.ok((await page.evaluate(() => document.documentElement.scrollWidth)) <= width);
  assert.deepEqual(faults, []);
}

try {
  await look("light", 1280);
  await look("dark", 360);
} finally {
  await browser.close();
}
