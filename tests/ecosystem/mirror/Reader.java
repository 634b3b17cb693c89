import java.io.*;
import java.time.Duration;
import java.util.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** A member of the group `app` that prints each record's place, until its input ends. */
public class Reader {
  static volatile boolean closing;

  public static void main(String[] args) throws Exception {
    Map<String, Object> settings =
        Map.of(
            "bootstrap.servers", args[0],
            "group.id", "app",
            "group.protocol", args[1],
            "isolation.level", "read_committed",
            "auto.offset.reset", "earliest");
    var bytes = new ByteArrayDeserializer();
    new Thread(Reader::awaitEnd).start();
    try (var consumer = new KafkaConsumer<>(settings, bytes, bytes)) {
      consumer.subscribe(Arrays.asList(args).subList(2, args.length));
      while (!closing)
        for (var each : consumer.poll(Duration.ofMillis(200)))
          System.out.println(each.topic() + " " + each.partition() + " " + each.offset());
    }
  }

  static void awaitEnd() {
    try {
      System.in.readAllBytes();
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
    closing = true;
  }
}
