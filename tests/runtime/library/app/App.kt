// Uses the Kotlin class as an app does. It holds the chat whose turns are on stdin, and prints each answer in hex.
import halfbyte.*
import kotlin.concurrent.thread

fun statusOf(call: () -> Unit) = (runCatching(call).exceptionOrNull() as HalfbyteException).status

/** For a model that writes one plain character for each token, and never stops. */
fun checkCalls(folder: String) {
    check(statusOf { Chat("$folder/absent") } == Status.BAD_FILE)
    check(statusOf { Chat(folder, system = "x".repeat(999)) } == Status.TOO_LONG)
    check(chooseProgram(folder) == "model.pte")
    val chat = Chat(folder)
    check(statusOf { chat.send("a\u0000b") } == Status.BAD_INPUT)
    check(statusOf { chat.settings = chat.settings.copy(topP = 2f) } == Status.BAD_INPUT)

    val cancelled = chat.send("Hi") { thread { chat.cancel() }.join() }
    check(cancelled.end == End.CANCELLED && cancelled.text.length == 1)
    check(runCatching { chat.send("Hi") { error("The app's own") } }.exceptionOrNull()?.message == "The app's own")
    check(statusOf { chat.send("Hi") { chat.close() } } == Status.BUSY)

    val settings = chat.settings.copy(seed = -7, maxNewTokens = 3)
    chat.settings = settings
    chat.reset()
    check(chat.settings == settings && chat.send("Hi").promptTokens == cancelled.promptTokens)
    check(chat.complete("<s>" + chat.escape("<s>🙂")).promptTokens == 1 + 3 + 4)
    repeat(2) { chat.close() }
    chat.cancel()
    check(runCatching { chat.send("Hi") }.exceptionOrNull() is IllegalStateException)
}

fun main(words: Array<String>) {
    val (folder, system, limit) = words
    words.getOrNull(3)?.let(::checkCalls)
    Chat(folder, system).use { chat ->
        chat.settings = chat.settings.copy(maxNewTokens = limit.toInt())
        System.`in`.bufferedReader().forEachLine { message ->
            val streamed = StringBuilder()
            val answer = chat.send(message) { streamed.append(it) }
            check(answer.text == streamed.toString())
            println("${answer.droppedTurns}:" + answer.text.encodeToByteArray().joinToString("") { "%02x".format(it) })
        }
    }
}
